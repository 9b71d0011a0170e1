"""Benchmarks that count with the TPU compiler. They need libtpu, and no TPU."""
