"""The headers of harmony, gpt-oss's format, in which an answer is several messages.

    <|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}

The last message is a call, as here, or is on the channel `final`. The prompt has the first one's
`<|start|>assistant`.
"""

import re

from jetllama.tokenization import markers

# Texts.
ASSISTANT = f"{markers.HARMONY_START}assistant"
NEXT_MESSAGE = markers.HARMONY_END + ASSISTANT

# Patterns.
CHANNEL = re.escape(markers.HARMONY_CHANNEL)
MESSAGE = re.escape(markers.HARMONY_MESSAGE)
RECIPIENT = r" to=functions\."
CALL_CHANNEL = f"{CHANNEL}(?:commentary|analysis)"
# A header may end with the type of its message, such as `json`.
HEADER_END = f"(?:(?: | ?{re.escape(markers.HARMONY_CONSTRAIN)} ?)[A-Za-z_]{{1,16}})?{MESSAGE}"


def header(channel: str) -> str:
    """The text of a header that names only its channel."""
    return f"{markers.HARMONY_CHANNEL}{channel}{markers.HARMONY_MESSAGE}"
