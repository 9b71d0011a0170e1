"""The attention cases of `jetllama check`."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.analysis.check import reference
from jetllama.analysis.check.reference import Floats
from jetllama.analysis.check.sizes import BFLOAT16, Sizes, random_normal
from jetllama.analysis.check.timing import KernelCall
from jetllama.analysis.floors import Work
from jetllama.engine.layout import nbytes
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.quantization.vectors import SCALE_BYTES
from jetllama.step import Span
from jetllama.util.arrays import HostArray, ceil_div, pad_to

_HEADS = 8
_KV_HEADS = 2


def _bucket(tokens: int) -> int:
    """The size of a step with its padding: the next power of two."""
    return 1 << (tokens - 1).bit_length()


class _Segment(NamedTuple):
    """The tokens at positions start:stop of one sequence."""

    sequence: int
    start: int
    stop: int


@dataclass(frozen=True)
class AttentionCase:
    """One step of RoPE, cache write and attention, on scattered pages with NaN in stale slots."""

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
    def _segments(self) -> list[_Segment]:
        """The tokens that each sequence adds in the step that is checked."""
        added = self.sizes.mixed if self.mixed else self.sizes.decode
        cached = np.linspace(0.5, 1.5, len(added)) * self.sizes.context
        return [_Segment(s, int(at), int(at) + n) for s, (at, n) in enumerate(zip(cached, added))]

    @property
    def _max_length(self) -> int:
        return max(segment.stop for segment in self._segments)

    @property
    def _step_tokens(self) -> int:
        return _bucket(sum(segment.stop - segment.start for segment in self._segments))

    @property
    def work(self) -> Work:
        """Each visible key and value is read once, and multiplied by each query that sees it."""
        window = self.window or self._max_length
        tokens_read = sum(stop - max(0, start + 1 - window) for _, start, stop in self._segments)
        pairs = sum(
            min(at + 1, window) for _, start, stop in self._segments for at in range(start, stop)
        )
        vector = self.head_dim + SCALE_BYTES if self.int8 else self.head_dim * BFLOAT16.itemsize
        return Work(
            bytes_read=tokens_read * _KV_HEADS * 2 * vector,
            flops=pairs * _HEADS * 4 * self.head_dim,
        )

    @cached_property
    def _tokens(self) -> HostArray:
        return random_normal(
            self._max_length + len(self._segments), _HEADS + 2 * _KV_HEADS, self.head_dim
        )

    def _qkv(self, segment: _Segment) -> HostArray:
        """The segment's inputs. Sequence s is offset s tokens into one shared random array."""
        return self._tokens[segment.sequence :][segment.start : segment.stop]

    def expected_results(self) -> list[Floats]:
        """The acceptable results. With int8 pages, keys may or may not pass through bfloat16.

        That rounding tips some keys to the next int8 level, which would use up most of the
        tolerance, so both results are accepted.
        """
        roundings = (False, True) if self.int8 else (False,)
        return [self._expected_result(bfloat16_keys) for bfloat16_keys in roundings]

    def _expected_result(self, bfloat16_keys: bool) -> Floats:
        attention = partial(
            reference.attention,
            bfloat16_keys=bfloat16_keys,
            int8=self.int8,
            window=self.window,
            softcap=self.softcap,
        )
        results = []
        for segment in self._segments:
            queries = self._qkv(segment)[:, :_HEADS].astype(np.float32)
            cached = self._qkv(segment._replace(start=0))[:, _HEADS:].astype(np.float32)
            keys, values = np.split(cached, 2, axis=1)
            results.append(attention(queries, keys, values))
        return np.asarray(pad_to(np.concatenate(results), self._step_tokens))

    def call(self, backend: Backend, timing_only: bool = False) -> KernelCall:
        """The kernel and its inputs, with the KV cache filled unless `timing_only`.

        The backend fills the cache itself, since only it knows the layout of a page.
        """
        sequences = len(self._segments)
        page_size = backend.page_size(sequences, self._max_length)
        table_width = ceil_div(self._max_length, page_size)
        page_ends = np.cumsum([ceil_div(segment.stop, page_size) for segment in self._segments])
        page_count = int(page_ends[-1])
        table = np.split(np.random.default_rng(0).permutation(page_count), page_ends[:-1])

        def kernel(
            qkv: jax.Array, pages: Pages, shared: tuple[jax.Array, Batch]
        ) -> tuple[jax.Array, Pages]:
            rotation, batch = shared
            return backend.attend(
                qkv, rotation, pages, batch, window=self.window, softcap=self.softcap
            )

        def step(segments: list[_Segment], size: int, pages: Pages) -> KernelCall:
            spans = [
                Span([0] * (stop - start), stop, [array("i", table[sequence])])
                for sequence, start, stop in segments
            ]
            batch = Batch.pack(spans, size, min(size, sequences), table_width)
            qkv = np.concatenate(list(map(self._qkv, segments))).astype(backend.activation_dtype)
            positions = np.concatenate([np.arange(start, stop) for _, start, stop in segments])
            rotation = reference.rotation(pad_to(positions, size), self.head_dim)
            return KernelCall(
                kernel, inputs=pad_to(qkv, size), state=pages, shared=(rotation, batch)
            )

        shapes = backend.page_shapes(page_count, _KV_HEADS, page_size, self.head_dim, self.int8)
        pages = jax.tree.map(_all_bits_set, shapes)
        if not timing_only:
            fill = jax.jit(kernel, donate_argnums=1)
            chunk = _bucket(sum(self.sizes.mixed))
            for segment in self._cached_segments(chunk):
                earlier = step([segment], chunk, pages)
                _, pages = fill(earlier.inputs, earlier.state, earlier.shared)
        return step(self._segments, self._step_tokens, pages)

    def _cached_segments(self, max_tokens: int) -> Iterator[_Segment]:
        """The tokens that are cached before the step, in segments of up to `max_tokens`."""
        for segment in self._segments:
            for start in range(0, segment.start, max_tokens):
                yield _Segment(segment.sequence, start, min(start + max_tokens, segment.start))


def _all_bits_set(like: jax.ShapeDtypeStruct) -> jax.Array:
    """An array that reads as NaN at any float width, however a backend packs its pages."""
    raw_bytes = np.full(nbytes(like), 0xFF, np.uint8)
    return jnp.array(raw_bytes.view(like.dtype).reshape(like.shape))
