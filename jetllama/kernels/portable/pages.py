"""How pages of the KV cache are stored, which plain-XLA attention need not know."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.batch import PAGE_BITS, Pages

_FLOATS_BY_BITS = {bits: floats for floats, bits in PAGE_BITS.items()}


class PageContents(NamedTuple):
    """What the pages with ids of shape [...] hold. Only int8 pages have scales."""

    keys: jax.Array  # [..., K, page_size, D], as floats or int8
    values: jax.Array  # [..., K, page_size, D]
    key_scales: jax.Array | None  # [..., K, page_size]
    value_scales: jax.Array | None  # [..., K, page_size]


class PageLayout(Protocol):
    def page_size(self, pages: Pages) -> int:
        """The tokens in one page."""

    def read(self, pages: Pages, ids: jax.Array, head_dim: int) -> PageContents:
        """Gathers the pages `ids`, without any padding beyond `head_dim`."""


def _gather_halves(pool: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """pool[ids, :, 0] and pool[ids, :, 1], as two gathers that XLA can fuse into their readers."""
    kv_heads = pool.shape[1]
    halves = lax.collapse(pool, 0, 3)
    rows = 2 * (ids[..., None] * kv_heads + jnp.arange(kv_heads))
    return halves[rows], halves[rows + 1]


class PortableLayout:
    """Values are [pages, K, 2, page_size, D]: a head's keys, and then its values.

    Scales are [pages, K, 2, page_size]. 16-bit floats may be stored as their bits.
    """

    def page_size(self, pages: Pages) -> int:
        return int(pages.values.shape[3])

    def read(self, pages: Pages, ids: jax.Array, head_dim: int) -> PageContents:
        floats = _FLOATS_BY_BITS.get(pages.values.dtype, pages.values.dtype)
        keys, values = (half.view(floats) for half in _gather_halves(pages.values, ids))
        if pages.scales is None:
            return PageContents(keys, values, None, None)
        return PageContents(keys, values, *_gather_halves(pages.scales, ids))


PORTABLE_LAYOUT = PortableLayout()
