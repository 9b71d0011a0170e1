"""Forwards to `jetllama.runtime.loop`."""

from jetllama.runtime.loop import EngineLoop, logger

__all__ = ["EngineLoop", "logger"]
