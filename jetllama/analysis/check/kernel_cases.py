"""The kernel cases of `jetllama check`: their inputs, their right answers and their least work."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.analysis.check import reference
from jetllama.analysis.check.reference import Floats
from jetllama.analysis.check.timing import KernelCall
from jetllama.analysis.floors import Work
from jetllama.engine.layout import nbytes
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.quantization.array import Matrix
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from jetllama.quantization.vectors import SCALE_BYTES
from jetllama.step import Span
from jetllama.util.arrays import HostArray, ceil_div, pad_to

BFLOAT16 = np.dtype("bfloat16")
_HEADS = 8
_KV_HEADS = 2
_SOFTCAP = 2.0  # Scores are about 1 in size, so a cap of 50 would change too little to be seen.


@dataclass(frozen=True)
class Sizes:
    """How large the cases are, and how often they are repeated to be timed."""

    weight: tuple[int, int]  # [out, in]
    decode: tuple[int, ...]  # The tokens that each sequence adds in a decode step,
    mixed: tuple[int, ...]  # and in a step that also has parts of prompts.
    context: int  # Sequences already hold from half to one and a half times this.
    window: int
    layers: int  # Calls in one program.
    portable_layers: int  # Fewer when the portable kernel is timed beside it: it compiles slowly.
    launches: int  # Programs in one timing.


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


def _bucket(tokens: int) -> int:
    """The size of a step with its padding: the next power of two."""
    return 1 << (tokens - 1).bit_length()


def _noise(*shape: int) -> HostArray:
    """Seeded by its shape, and in bfloat16, so that every backend gets the very same numbers."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(BFLOAT16)


@lru_cache(maxsize=1)  # Cases that share a weight are neighbours.
def _weight(shape: tuple[int, int], scheme: str | None) -> Matrix:
    return quantize(_noise(*shape), STORED_SCHEMES[scheme]) if scheme else _noise(*shape)


@dataclass(frozen=True)
class MatmulCase:
    """Activations times a plain or quantized weight."""

    sizes: Sizes
    scheme: str | None
    rows: int

    @property
    def weight(self) -> Matrix:
        return _weight(self.sizes.weight, self.scheme)

    @property
    def name(self) -> str:
        return f"matmul, {self.scheme or 'bfloat16'}, {self.rows} rows"

    @property
    def work(self) -> Work:
        channels, columns = self.weight.shape
        return Work(bytes_read=nbytes(self.weight), flops=2 * self.rows * channels * columns)

    def _activations(self) -> HostArray:
        return _noise(self.rows, self.weight.shape[1])

    def right_answers(self) -> list[Floats]:
        x: Floats = self._activations().astype(np.float32)
        return [x @ reference.dequantize(self.weight).T]

    def call(self, backend: Backend, only_to_time: bool = False) -> KernelCall:
        """`only_to_time` saves nothing here, since a matmul needs no earlier steps."""

        def kernel(inputs: tuple[jax.Array, Any], state: None, _: None) -> tuple[jax.Array, None]:
            return backend.matmul(*inputs), state

        x = self._activations().astype(backend.activation_dtype)
        return KernelCall(kernel, inputs=(x, backend.pack(self.weight)))


class _Run(NamedTuple):
    """The tokens at positions start:stop of one sequence."""

    sequence: int
    start: int
    stop: int


@dataclass(frozen=True)
class AttentionCase:
    """One step of RoPE, cache write and attention, on scattered pages whose stale slots are NaN."""

    sizes: Sizes
    head_dim: int
    int8: bool
    mixed: bool
    window: int | None = None
    softcap: float | None = None

    @property
    def name(self) -> str:
        parts = [
            "attention",
            "int8" if self.int8 else "bfloat16",
            f"head size {self.head_dim}",
            "mixed" if self.mixed else "decode",
        ]
        if self.window:
            parts.append(f"window {self.window}")
        if self.softcap:
            parts.append(f"cap {self.softcap:g}")
        return ", ".join(parts)

    @cached_property
    def _runs(self) -> list[_Run]:
        """The step that is checked."""
        added = self.sizes.mixed if self.mixed else self.sizes.decode
        cached = np.linspace(0.5, 1.5, len(added)) * self.sizes.context
        return [_Run(s, int(at), int(at) + n) for s, (at, n) in enumerate(zip(cached, added))]

    @property
    def _longest(self) -> int:
        return max(run.stop for run in self._runs)

    @property
    def _step_tokens(self) -> int:
        return _bucket(sum(run.stop - run.start for run in self._runs))

    @property
    def work(self) -> Work:
        """Each key and value that is seen is read once, and meets each query that sees it."""
        window = self.window or self._longest
        tokens_read = sum(run.stop - max(0, run.start + 1 - window) for run in self._runs)
        pairs = sum(min(at + 1, window) for run in self._runs for at in range(run.start, run.stop))
        vector = self.head_dim + SCALE_BYTES if self.int8 else self.head_dim * BFLOAT16.itemsize
        return Work(
            bytes_read=tokens_read * _KV_HEADS * 2 * vector,
            flops=pairs * _HEADS * 4 * self.head_dim,
        )

    @cached_property
    def _tokens(self) -> HostArray:
        return _noise(self._longest + len(self._runs), _HEADS + 2 * _KV_HEADS, self.head_dim)

    def _qkv(self, run: _Run) -> HostArray:
        """Sequence s starts s tokens into one stretch of noise: all differ, and little is drawn."""
        return self._tokens[run.sequence :][run.start : run.stop]

    def right_answers(self) -> list[Floats]:
        """int8 pages have two, since keys may or may not be rounded to bfloat16 on their way there.

        That rounding tips some keys to the next int8 level, which would use up most of the tolerance.
        """
        roundings = (False, True) if self.int8 else (False,)
        return [self._answer(bfloat16_keys) for bfloat16_keys in roundings]

    def _answer(self, bfloat16_keys: bool) -> Floats:
        attention = partial(
            reference.attention,
            bfloat16_keys=bfloat16_keys,
            int8=self.int8,
            window=self.window,
            softcap=self.softcap,
        )
        results = []
        for run in self._runs:
            queries = self._qkv(run)[:, :_HEADS].astype(np.float32)
            cached = self._qkv(run._replace(start=0))[:, _HEADS:].astype(np.float32)
            keys, values = np.split(cached, 2, axis=1)
            results.append(attention(queries, keys, values))
        return np.asarray(pad_to(np.concatenate(results), self._step_tokens))

    def call(self, backend: Backend, only_to_time: bool = False) -> KernelCall:
        """The backend owns the layout of a page, so it fills the cache itself, unless `only_to_time`."""
        sequences = len(self._runs)
        page_size = backend.page_size(sequences, self._longest)
        table_width = ceil_div(self._longest, page_size)
        page_ends = np.cumsum([ceil_div(run.stop, page_size) for run in self._runs])
        page_count = int(page_ends[-1])
        table = np.split(np.random.default_rng(0).permutation(page_count), page_ends[:-1])

        def kernel(
            qkv: jax.Array, pages: Pages, shared: tuple[jax.Array, Batch]
        ) -> tuple[jax.Array, Pages]:
            rotation, batch = shared
            return backend.attend(
                qkv, rotation, pages, batch, window=self.window, softcap=self.softcap
            )

        def step(runs: list[_Run], size: int, pages: Pages) -> KernelCall:
            spans = [
                Span([0] * (run.stop - run.start), run.stop, array("i", table[run.sequence]))
                for run in runs
            ]
            batch = Batch.pack(spans, size, min(size, sequences), table_width)
            qkv = np.concatenate([self._qkv(run) for run in runs]).astype(backend.activation_dtype)
            positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
            rotation = reference.rotation(pad_to(positions, size), self.head_dim)
            return KernelCall(
                kernel, inputs=pad_to(qkv, size), state=pages, shared=(rotation, batch)
            )

        shapes = backend.page_shapes(page_count, _KV_HEADS, page_size, self.head_dim, self.int8)
        pages = jax.tree.map(_all_bits_set, shapes)
        if not only_to_time:
            fill = jax.jit(kernel, donate_argnums=1)
            chunk = _bucket(sum(self.sizes.mixed))
            for run in self._earlier_runs(chunk):
                earlier = step([run], chunk, pages)
                _, pages = fill(earlier.inputs, earlier.state, earlier.shared)
        return step(self._runs, self._step_tokens, pages)

    def _earlier_runs(self, most: int) -> Iterator[_Run]:
        """All that is cached before the step, in runs of up to `most` tokens."""
        for run in self._runs:
            for start in range(0, run.start, most):
                yield _Run(run.sequence, start, min(start + most, run.start))


def _all_bits_set(like: jax.ShapeDtypeStruct) -> jax.Array:
    """NaN as a float of any width, however a backend packs its values and scales."""
    octets = np.full(nbytes(like), 0xFF, np.uint8)
    return jnp.array(octets.view(like.dtype).reshape(like.shape))


KernelCase = MatmulCase | AttentionCase


def kernel_cases(sizes: Sizes) -> list[KernelCase]:
    both = (False, True)
    return [
        *(
            MatmulCase(sizes, scheme, rows)
            for scheme in (None, *STORED_SCHEMES)
            for rows in (8, 256)
        ),
        *(
            AttentionCase(sizes, head_dim, int8=int8, mixed=mixed)
            for head_dim, int8, mixed in product((64, 128, 256), both, both)
        ),
        AttentionCase(sizes, 128, int8=False, mixed=False, window=sizes.window),
        AttentionCase(sizes, 64, int8=True, mixed=True, window=sizes.window),
        AttentionCase(sizes, 128, int8=True, mixed=False, softcap=_SOFTCAP),
        AttentionCase(sizes, 256, int8=False, mixed=True, window=sizes.window, softcap=_SOFTCAP),
    ]
