"""Tokenizers and streaming decode."""
