"""Reading checkpoints of every supported format, and writing our own."""
