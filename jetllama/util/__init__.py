"""Plumbing that knows nothing of models or requests."""
