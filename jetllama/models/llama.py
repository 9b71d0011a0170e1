"""Forwards to where these now live."""

from jetllama.models.decoder import Decoder as Llama
from jetllama.models.layers import Head

__all__ = ["Head", "Llama"]
