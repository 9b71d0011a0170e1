"""Hugging Face checkpoints that another tool has quantized."""
