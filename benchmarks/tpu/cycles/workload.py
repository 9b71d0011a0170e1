"""The batch that is counted."""

from array import array
from dataclasses import dataclass

import numpy as np

from jetllama.engine.layout import Layout, bucket_for
from jetllama.errors import ConfigError
from jetllama.kernels.batch import Batch
from jetllama.step import Span
from jetllama.util.arrays import ceil_div


@dataclass(frozen=True)
class Workload:
    """Sequences that each decode one token, and then perhaps a prompt that starts from nothing."""

    decode_lengths: list[int]
    prompt: int

    @classmethod
    def of(cls, layout: Layout, context: int, prompt: int) -> "Workload":
        """A full batch, whose lengths are spread evenly from half to one and a half `context`."""
        count = layout.sequences - (1 if prompt else 0) if context else 0
        middles = (np.arange(count) + 0.5) / max(count, 1)
        lengths = np.ceil(context * (0.5 + middles)).astype(int)
        workload = cls(np.random.default_rng(0).permutation(lengths).tolist(), prompt)
        if not workload.tokens:
            raise ConfigError("there is nothing to count; set --context or --prefill_tokens")
        if max(workload.lengths) > layout.length:
            raise ConfigError(f"raise --max_cache_length to {max(workload.lengths)} or more")
        if workload.tokens > layout.step_tokens:
            raise ConfigError(f"raise --max_batch_tokens to {workload.tokens} or more")
        return workload

    @property
    def lengths(self) -> list[int]:
        return self.decode_lengths + ([self.prompt] if self.prompt else [])

    @property
    def tokens(self) -> int:
        return len(self.decode_lengths) + self.prompt

    @property
    def scores(self) -> int:
        """The pairs of a query and a key, for one head."""
        return sum(self.decode_lengths) + self.prompt * (self.prompt + 1) // 2

    def batch(self, layout: Layout) -> Batch:
        """The workload's batch, as the runner would pack it."""
        added = [1] * len(self.decode_lengths) + [self.prompt]
        spans, first = [], 0
        for count, length in zip(added, self.lengths):
            pages = array("i", range(first, first + ceil_div(length, layout.page_size)))
            spans.append(Span([0] * count, length, [pages]))
            first += len(pages)
        size = bucket_for(layout.token_buckets, self.tokens)
        return Batch.pack(spans, size, min(size, layout.sequences), layout.table_width)
