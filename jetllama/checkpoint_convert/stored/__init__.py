"""Our own checkpoint format: its manifest, its writer, and a reader for each version."""
