"""A stand-in for an accelerator's backend, whose kernels are plain XLA that a test can spoil.

As a program it is one host of a server, and on process 1 its attention is wrong.
"""

import sys
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jetllama.cli.main import main
from jetllama.engine import layout
from jetllama.kernels.backend import Kernel
from jetllama.kernels.portable.backend import PortableBackend

FAULTS = {}  # By kernel: a function that spoils its result.


class Packed(NamedTuple):
    weight: object


@dataclass(frozen=True)
class StandIn(PortableBackend):
    name: ClassVar[str] = "stand-in"
    kernels: ClassVar = tuple(Kernel)
    smallest_bucket: ClassVar[int] = 4

    def _result(self, kernel, result):
        return FAULTS[kernel](result) if self.uses(kernel) and kernel in FAULTS else result

    def pack_experts(self, stacked, count):
        packed = super().pack_experts(stacked, count)
        return Packed(packed) if self.uses(Kernel.GROUPED_MATMUL) else packed

    def grouped_matmul(self, x, weights, experts):
        weights = weights.weight if isinstance(weights, Packed) else weights
        return self._result(Kernel.GROUPED_MATMUL, super().grouped_matmul(x, weights, experts))

    def attend(self, *arguments, **options):
        out, pages = super().attend(*arguments, **options)
        return self._result(Kernel.ATTENTION, out), self._result(Kernel.CACHE_WRITE, pages)


if __name__ == "__main__":
    if "--process_id=1" in sys.argv:
        FAULTS[Kernel.ATTENTION] = lambda out: -out
    layout.backend_for = lambda _, dtype, portable: StandIn(dtype)
    main(["serve", *sys.argv[1:]])
