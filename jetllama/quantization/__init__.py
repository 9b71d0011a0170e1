"""The quantized array and its schemes."""
