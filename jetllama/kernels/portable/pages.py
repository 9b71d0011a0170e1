"""How pages of the KV cache are stored, which plain-XLA attention need not know."""

from typing import NamedTuple, Protocol

import jax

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


class PortableLayout:
    """Values are [pages, K, 2, page_size, D]: a head's keys, and then its values.

    Scales are [pages, K, 2, page_size]. 16-bit floats may be stored as their bits.
    """

    def page_size(self, pages: Pages) -> int:
        return int(pages.values.shape[3])

    def read(self, pages: Pages, ids: jax.Array, head_dim: int) -> PageContents:
        stored = pages.values[ids]
        stored = stored.view(_FLOATS_BY_BITS.get(stored.dtype, stored.dtype))
        keys, values = stored[..., 0, :, :], stored[..., 1, :, :]
        if pages.scales is None:
            return PageContents(keys, values, None, None)
        scales = pages.scales[ids]
        return PageContents(keys, values, scales[..., 0, :], scales[..., 1, :])


PORTABLE_LAYOUT = PortableLayout()
