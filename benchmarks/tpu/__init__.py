"""Counts from the TPU compiler. These need libtpu, and no TPU."""
