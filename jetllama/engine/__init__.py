"""The compiled step, and the JetStream Engine over it."""
