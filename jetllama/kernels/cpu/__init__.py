"""C++ kernels for CPU, called through XLA's FFI."""
