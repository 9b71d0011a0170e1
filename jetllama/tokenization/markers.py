"""What chat formats write around reasoning and tool calls. A tokenizer may have a token for each."""

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<tool_call>"
END_TOOL_CALL = "</tool_call>"
TOOL_RESPONSE = "<tool_response>"
END_TOOL_RESPONSE = "</tool_response>"
MISTRAL_CALLS = "[TOOL_CALLS]"
PYTHON_TAG = "<|python_tag|>"

# Where an answer is parsed or follows a grammar, these count as text even if they are special tokens.
WRITTEN_BY_MODELS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, MISTRAL_CALLS, PYTHON_TAG)
ALL = (*WRITTEN_BY_MODELS, TOOL_RESPONSE, END_TOOL_RESPONSE)
