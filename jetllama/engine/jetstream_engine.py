"""The public import path of the Engine, which is defined in `jetllama.jetstream.engine`."""

from jetllama.jetstream.engine import DecodeState, JetStreamEngine
from jetllama.jetstream.prefill import Prefix

__all__ = ["DecodeState", "JetStreamEngine", "Prefix"]
