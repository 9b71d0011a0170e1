"""Counts a TPU program's cycles without a TPU. docs/tpu-speed.md describes the method.

`hlo` reads the compiled program, and `schedule` the bundles that the compiler dumps for each of its
operations. `machine` runs those bundles, on the integers that `operands` works out from a real
batch. `program` adds up a whole program, `step` the programs of a step, and `peer` vLLM's kernels.
"""
