"""The types that callers fill in and get back. Nothing here imports JAX."""
