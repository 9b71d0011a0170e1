"""What each layer keeps in the KV cache, and how the cache is divided among the kinds of layer.

Layers that declare the same `CacheSpec` form a group. A group has pages of its own, and each
sequence has a page table for each group.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from jetllama.util.arrays import ceil_div

# A group that drops old tokens has this many times the pages that its batch holds, so that finished
# conversations can keep their last tokens while others run.
_ROOM_FOR_PREFIXES = 1.25


class CacheSpec(Protocol):
    """Which of a sequence's tokens a layer attends to. It need keep no others."""

    def first_visible(self, position: int) -> int:
        """The earliest position that the token at `position` sees. It never falls."""

    def most_visible(self, length: int) -> int:
        """The most tokens that any token sees, in a sequence of `length`."""


@dataclass(frozen=True)
class FullCache:
    def first_visible(self, position: int) -> int:
        return 0

    def most_visible(self, length: int) -> int:
        return length


@dataclass(frozen=True)
class WindowCache:
    window: int

    def first_visible(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def most_visible(self, length: int) -> int:
        return min(self.window, length)


@dataclass(frozen=True)
class ChunkCache:
    chunk: int

    def first_visible(self, position: int) -> int:
        return position // self.chunk * self.chunk

    def most_visible(self, length: int) -> int:
        return min(self.chunk, length)


@dataclass(frozen=True)
class StateCache:
    """A recurrent layer's. Its "page" is the state after the last token so far on that page.

    So a token needs only the page of the one before it. The state after a full page is a *snapshot*,
    from which any sequence with that prefix can go on.
    """

    def first_visible(self, position: int) -> int:
        return max(position - 1, 0)

    def most_visible(self, length: int) -> int:
        return min(2, length)


def pages_held(spec: CacheSpec, length: int, page_size: int) -> int:
    """The most pages that a sequence holds at once, while it decodes up to `length` tokens."""
    straddled = ceil_div(spec.most_visible(length) - 1, page_size) + 1
    return min(straddled, ceil_div(length, page_size))


def least_pages(spec: CacheSpec, length: int, page_size: int, tile_tokens: int) -> int:
    """With fewer, a sequence could not reach `length`, since a tile's tokens all run in one step."""
    pages = pages_held(spec, length, page_size) + ceil_div(tile_tokens - 1, page_size)
    return min(pages, ceil_div(length, page_size))


class CacheGroup(NamedTuple):
    spec: CacheSpec
    layers: tuple[int, ...]
    pages: int  # Each holds its tokens for all the group's layers.
    host_pages: int = 0  # Room in the host's memory, for pages that the device has evicted.

    @property
    def has_states(self) -> bool:
        return isinstance(self.spec, StateCache)


def layers_by_spec(specs: Sequence[CacheSpec]) -> dict[CacheSpec, tuple[int, ...]]:
    """The groups' layers, given each layer's spec. This is the groups' order everywhere."""
    return {
        spec: tuple(layer for layer, own in enumerate(specs) if own == spec)
        for spec in dict.fromkeys(specs)
    }


@dataclass(frozen=True)
class CacheSizer:
    """Divides a budget among the groups. A budget of n is the memory of n pages in every layer.

    States are no part of it, since their number follows the batch, and not the sequences' length.
    """

    specs: tuple[CacheSpec, ...]  # Each layer's.
    page_size: int
    length: int  # The longest sequence.
    step_tokens: int
    page_bytes: tuple[int, ...] = ()  # Each layer's, if they differ.
    tile_tokens: int = 1  # More, if the model reads images.

    @cached_property
    def _layers(self) -> dict[CacheSpec, tuple[int, ...]]:
        groups = layers_by_spec(self.specs)
        return {spec: layers for spec, layers in groups.items() if spec != StateCache()}

    @cached_property
    def _group_bytes(self) -> list[int]:
        each = self.page_bytes or (1,) * len(self.specs)
        return [sum(each[layer] for layer in layers) for layers in self._layers.values()]

    @property
    def _least(self) -> list[int]:
        return [
            least_pages(spec, self.length, self.page_size, self.tile_tokens)
            for spec in self._layers
        ]

    def _needs(self, sequences: int) -> list[int]:
        """Each group's pages, for that many sequences at full length and a step of new tokens."""
        whole = sequences * ceil_div(self.length, self.page_size)
        step = ceil_div(self.step_tokens, self.page_size)
        held = [sequences * pages_held(spec, self.length, self.page_size) for spec in self._layers]
        return [min(max(each + step, int(each * _ROOM_FOR_PREFIXES)), whole) for each in held]

    def _budget(self, pages: Sequence[int]) -> int:
        total = sum(count * size for count, size in zip(pages, self._group_bytes))
        return ceil_div(total, sum(self._group_bytes))

    @property
    def least_budget(self) -> int:
        """With less, not even one sequence could reach its full length."""
        return self._budget(self._least)

    def budget_for(self, sequences: int) -> int:
        return self._budget(self._needs(sequences))

    def _fill(self, pages: Sequence[int], wanted: Sequence[float], budget: int) -> list[int]:
        """Adds pages to whichever groups have fewest, up to what each wants, within the budget."""

        def filled(level: int) -> list[int]:
            return [max(now, int(min(most, level))) for now, most in zip(pages, wanted)]

        levels = range(1, budget * sum(self._group_bytes) // min(self._group_bytes) + 1)
        return filled(bisect_right(levels, budget, key=lambda level: self._budget(filled(level))))

    def groups(
        self, budget: int, sequences: int, host_budget: int = 0, states: int = 0
    ) -> tuple[CacheGroup, ...]:
        """One sequence is provided for first, and then the batch. The rest is for prefixes."""
        pages = self._least
        for wanted in (self._needs(1), self._needs(sequences), [math.inf] * len(pages)):
            pages = self._fill(pages, wanted, budget)
        counts = {StateCache(): states, **dict(zip(self._layers, pages))}
        return tuple(
            CacheGroup(spec, layers, counts[spec], host_pages=counts[spec] * host_budget // budget)
            for spec, layers in layers_by_spec(self.specs).items()
        )

    def longest_sequence(self, budget: int, sequences: int) -> int:
        """The length that one sequence could reach, with no window's share taken from the batch."""
        pages = self._fill([0] * len(self._layers), self._needs(sequences), budget)
        short = [count for count, least in zip(pages, self._least) if count < least]
        return min(short) * self.page_size if short else self.length
