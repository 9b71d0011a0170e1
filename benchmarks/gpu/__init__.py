"""Counts and measurements for NVIDIA GPUs."""
