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


def pages_held(spec: CacheSpec, length: int, page_size: int) -> int:
    """The most pages that a sequence holds at once, while it decodes up to `length` tokens."""
    straddled = ceil_div(spec.most_visible(length) - 1, page_size) + 1
    return min(straddled, ceil_div(length, page_size))


class CacheGroup(NamedTuple):
    spec: CacheSpec
    layers: tuple[int, ...]
    pages: int  # Each holds its tokens for all the group's layers.
    host_pages: int = 0  # Room in the host's memory, for pages that the device has evicted.


def layers_by_spec(specs: Sequence[CacheSpec]) -> dict[CacheSpec, tuple[int, ...]]:
    """The groups' layers, given each layer's spec. This is the groups' order everywhere."""
    return {
        spec: tuple(layer for layer, own in enumerate(specs) if own == spec)
        for spec in dict.fromkeys(specs)
    }


@dataclass(frozen=True)
class CacheSizer:
    """Divides a budget among the groups. A budget of n is the memory of n pages in every layer."""

    specs: tuple[CacheSpec, ...]  # Each layer's.
    page_size: int
    length: int  # The longest sequence.
    step_tokens: int

    @cached_property
    def _layers(self) -> dict[CacheSpec, tuple[int, ...]]:
        return layers_by_spec(self.specs)

    @property
    def _least(self) -> list[int]:
        return [pages_held(spec, self.length, self.page_size) for spec in self._layers]

    def _needs(self, sequences: int) -> list[int]:
        """Each group's pages, for that many sequences at full length and a step of new tokens."""
        whole = sequences * ceil_div(self.length, self.page_size)
        step = ceil_div(self.step_tokens, self.page_size)
        held = [sequences * pages for pages in self._least]
        return [min(max(each + step, int(each * _ROOM_FOR_PREFIXES)), whole) for each in held]

    def _budget(self, pages: Sequence[int]) -> int:
        total = sum(count * len(layers) for count, layers in zip(pages, self._layers.values()))
        return ceil_div(total, len(self.specs))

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

        levels = range(1, budget * len(self.specs) + 1)
        return filled(bisect_right(levels, budget, key=lambda level: self._budget(filled(level))))

    def groups(self, budget: int, sequences: int, host_budget: int = 0) -> tuple[CacheGroup, ...]:
        """One sequence is provided for first, and then the batch. The rest is for prefixes."""
        pages = self._least
        for wanted in (self._needs(1), self._needs(sequences), [math.inf] * len(pages)):
            pages = self._fill(pages, wanted, budget)
        return tuple(
            CacheGroup(spec, layers, count, host_pages=count * host_budget // budget)
            for (spec, layers), count in zip(self._layers.items(), pages)
        )

    def longest_sequence(self, budget: int, sequences: int) -> int:
        """The length that one sequence could reach, with no window's share taken from the batch."""
        pages = self._fill([0] * len(self._layers), self._needs(sequences), budget)
        short = [count for count, least in zip(pages, self._least) if count < least]
        return min(short) * self.page_size if short else self.length
