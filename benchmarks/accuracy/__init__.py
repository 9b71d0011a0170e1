"""What quantization, defaults and grammars do to answers."""
