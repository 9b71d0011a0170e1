"""The engine's speed, through `LLM`."""
