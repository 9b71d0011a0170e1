"""The markers that chat formats put around reasoning and tool calls. Each may be a token."""

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<tool_call>"
END_TOOL_CALL = "</tool_call>"
TOOL_RESPONSE = "<tool_response>"
END_TOOL_RESPONSE = "</tool_response>"
MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_CALL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"
GRANITE_CALLS = "<|tool_call|>"
PYTHON_TAG = "<|python_tag|>"
PYTHON_START = "<|python_start|>"
PYTHON_END = "<|python_end|>"
DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
DEEPSEEK_END_CALLS = "<｜tool▁calls▁end｜>"
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
DEEPSEEK_END_CALL = "<｜tool▁call▁end｜>"
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"

# Where an answer is parsed or follows a grammar, these are text even if they are special tokens.
WRITTEN_BY_MODELS = (
    *(THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, GRANITE_CALLS),
    *(MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS, PYTHON_TAG, PYTHON_START, PYTHON_END),
    *(DEEPSEEK_CALLS, DEEPSEEK_END_CALLS, DEEPSEEK_CALL, DEEPSEEK_END_CALL, DEEPSEEK_SEPARATOR),
)
ALL = (*WRITTEN_BY_MODELS, TOOL_RESPONSE, END_TOOL_RESPONSE)
