"""How large the cases of `jetllama check` are, and the numbers that they are made of."""

from dataclasses import dataclass

import numpy as np

from jetllama.util.arrays import HostArray

BFLOAT16 = np.dtype("bfloat16")


@dataclass(frozen=True)
class Sizes:
    """How large the cases are, and how often they are repeated to be timed."""

    weight: tuple[int, int]  # [out, in]
    decode: tuple[int, ...]  # Tokens that each sequence adds in a decode step.
    mixed: tuple[int, ...]  # Tokens that each adds in a step that mixes prefill and decode.
    context: int  # Mean cached tokens; a sequence has from 0.5 to 1.5 times this.
    window: int
    layers: int  # Kernel calls in one timed program.
    portable_layers: int  # Fewer calls for the portable kernel, which compiles slowly.
    launches: int  # Program launches in one timing.


CPU_SIZES = Sizes(
    weight=(2048, 2048),
    decode=(1,) * 8,
    mixed=(1, 1, 99, 20),
    context=300,
    window=200,
    layers=1,
    portable_layers=1,
    launches=1,
)
# A matrix of Llama-3-8B's MLP, and the attention of one of four chips that share that model.
ACCELERATOR_SIZES = Sizes(
    weight=(14336, 4096),
    decode=(1,) * 128,
    mixed=(1,) * 62 + (300, 140),
    context=1024,
    window=600,
    layers=16,
    portable_layers=4,
    launches=8,
)


def random_normal(*shape: int) -> HostArray:
    """Random bfloat16 values, seeded by the shape, so every backend gets the same numbers."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(BFLOAT16)
