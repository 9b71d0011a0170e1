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
MISTRAL_THINK = "[THINK]"
MISTRAL_END_THINK = "[/THINK]"
GRANITE_CALLS = "<|tool_call|>"
PYTHON_TAG = "<|python_tag|>"
PYTHON_START = "<|python_start|>"
PYTHON_END = "<|python_end|>"
DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
DEEPSEEK_END_CALLS = "<｜tool▁calls▁end｜>"
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
DEEPSEEK_END_CALL = "<｜tool▁call▁end｜>"
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
OLMO_CALLS = "<function_calls>"
OLMO_END_CALLS = "</function_calls>"
GEMMA_CHANNEL = "<|channel>"
GEMMA_END_CHANNEL = "<channel|>"
GEMMA_CALL = "<|tool_call>"
GEMMA_END_CALL = "<tool_call|>"
GEMMA_QUOTE = '<|"|>'
GEMMA_RESPONSE = "<|tool_response>"
GEMMA_END_RESPONSE = "<tool_response|>"
HARMONY_START = "<|start|>"
HARMONY_END = "<|end|>"
HARMONY_CHANNEL = "<|channel|>"
HARMONY_CONSTRAIN = "<|constrain|>"
HARMONY_MESSAGE = "<|message|>"
HARMONY = (HARMONY_START, HARMONY_END, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_MESSAGE)

# Where an answer is parsed or follows a grammar, these are text even if they are special tokens.
WRITTEN_BY_MODELS = (
    *(THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, GRANITE_CALLS),
    *(MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS, PYTHON_TAG, PYTHON_START, PYTHON_END),
    *(DEEPSEEK_CALLS, DEEPSEEK_END_CALLS, DEEPSEEK_CALL, DEEPSEEK_END_CALL, DEEPSEEK_SEPARATOR),
    *(MISTRAL_THINK, MISTRAL_END_THINK, OLMO_CALLS, OLMO_END_CALLS),
    *(GEMMA_CHANNEL, GEMMA_END_CHANNEL, GEMMA_CALL, GEMMA_END_CALL, GEMMA_QUOTE),
    *HARMONY,
)
ALL = (*WRITTEN_BY_MODELS, TOOL_RESPONSE, END_TOOL_RESPONSE, GEMMA_RESPONSE, GEMMA_END_RESPONSE)
