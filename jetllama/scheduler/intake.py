"""Forwards to `jetllama.runtime.intake`."""

from jetllama.runtime.intake import Intake

__all__ = ["Intake"]
