"""The import path that release 0.1's example client uses. These are defined in `jetllama.chat`."""

from jetllama.chat.conversation import Message
from jetllama.chat.templates import encode_chat, render_chat

__all__ = ["Message", "encode_chat", "render_chat"]
