"""Estimates of what work costs, for the scheduler's choices. The unit is one token's matmuls."""

from collections.abc import Sequence
from typing import NamedTuple

from jetllama.cache_groups import CacheGroup


class Costs(NamedTuple):
    attention: float = 0.0  # A token attends to one other, in one layer.
    restore: float = 0.0  # One layer of one page comes back from the host's memory.

    def of_token(self, position: int, groups: Sequence[CacheGroup]) -> float:
        seen = sum(len(g.layers) * (position - g.spec.first_visible(position)) for g in groups)
        return 1 + self.attention * seen

    def of_tokens(self, start: int, end: int, groups: Sequence[CacheGroup]) -> float:
        return (end - start) * self.of_token((start + end) // 2, groups)
