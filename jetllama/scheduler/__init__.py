"""Continuous batching: which tokens run in each step, and on which pages."""
