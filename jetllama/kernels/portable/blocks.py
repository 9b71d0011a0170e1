"""What decode and prefill attention share: blocks of pages, and the rules for scores."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.batch import Pages
from jetllama.kernels.portable.pages import PageContents, PageLayout

_BLOCK_TOKENS = 128
_LOWEST_SCORE = -1e30  # Finite, so that subtracting it from itself gives no NaN.
_TINY = 1e-30


class SoftmaxState(NamedTuple):
    """An online softmax over the blocks seen so far, in float32."""

    peak: jax.Array  # [...]: the highest score.
    total: jax.Array  # [...]: the sum of exp(score - peak).
    out: jax.Array  # [..., D]: the sum of the values, under those same weights.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "SoftmaxState":
        zeros = jnp.zeros(shape[:-1], jnp.float32)
        return cls(zeros + _LOWEST_SCORE, zeros, jnp.zeros(shape, jnp.float32))

    def add(self, peak: jax.Array, total: jax.Array, out: jax.Array) -> "SoftmaxState":
        """Adds sums whose weights are relative to `peak`, which is no lower than the old one."""
        rescale = jnp.exp(self.peak - peak)
        return SoftmaxState(peak, self.total * rescale + total, self.out * rescale[..., None] + out)

    def result(self, sinks: jax.Array | None) -> jax.Array:
        """Zeros for a query that has seen nothing. The `sinks` are scores with no value."""
        total = self.total if sinks is None else self.total + jnp.exp(sinks - self.peak)
        return self.out / jnp.maximum(total, _TINY)[..., None]


@dataclass(frozen=True)
class PagedAttention:
    """One layer's cache and options. It is read in blocks, which are runs of whole pages."""

    pages: Pages
    table: jax.Array  # [S, pages of the longest sequence]
    layout: PageLayout
    head_dim: int
    precision: lax.Precision | None
    window: int | None
    softcap: float | None
    chunk: int | None = None
    sinks: jax.Array | None = None  # [K, G, 1]

    @property
    def page_size(self) -> int:
        return self.layout.page_size(self.pages)

    @property
    def block_pages(self) -> int:
        return min(max(_BLOCK_TOKENS // self.page_size, 1), int(self.table.shape[1]))

    def window_start(self, positions: jax.Array) -> jax.Array:
        if self.chunk is not None:
            return jnp.maximum(positions, 0) // self.chunk * self.chunk
        if self.window is None:
            return jnp.zeros_like(positions)
        return jnp.maximum(positions - self.window + 1, 0)

    def block_count(self, first: jax.Array, last: jax.Array) -> jax.Array:
        """How many blocks the queries at positions `first` to `last` see."""
        first_page = self.window_start(first) // self.page_size
        return (last // self.page_size - first_page) // self.block_pages + 1

    def read_block(
        self, sequences: jax.Array, first: jax.Array, blocks: jax.Array
    ) -> tuple[PageContents, jax.Array]:
        """Reads blocks, counted from the page where the window of position `first` starts.

        The arguments have one shape, [...]. Returns the contents, [..., block_pages, K, page_size,
        D], and the position of each slot, [..., block_pages, page_size].
        """
        start = self.window_start(first) // self.page_size + blocks * self.block_pages
        columns = start[..., None] + jnp.arange(self.block_pages)
        ids = self.table.at[sequences[..., None], columns].get(mode="clip")
        slots = columns[..., None] * self.page_size + jnp.arange(self.page_size)
        return self.layout.read(self.pages, ids, self.head_dim), slots

    def sees(
        self, positions: jax.Array, slots: jax.Array, last: jax.Array | None = None
    ) -> jax.Array:
        """Whether queries see slots. A query at position -1 sees none."""
        last = positions if last is None else last
        return (self.window_start(positions) <= slots) & (slots <= last)

    def scores(self, products: jax.Array, visible: jax.Array) -> jax.Array:
        """Scales, caps and masks the products of queries and keys."""
        scores = products * self.head_dim**-0.5
        if self.softcap is not None:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        return jnp.where(visible, scores, -jnp.inf)
