"""What a step runs on: a flat batch of tokens, and the pages of the KV cache.

Axis names, here and in the code that calls the kernels: T tokens, S sequences, E embedding,
H heads, K KV heads, D head size, V vocabulary.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jetllama.step import Span
from jetllama.util.arrays import Leaf

# XLA's CPU compiler converts a whole array of 16-bit floats to change a part of it, but it leaves
# integers alone. So pages of those floats are kept as their bits, in these types.
PAGE_BITS = {np.dtype(jnp.bfloat16): np.dtype("uint16"), np.dtype("float16"): np.dtype("int16")}


class Pages(struct.PyTreeNode):
    """One layer's KV cache. Both arrays are [pages, K, ...]; the backend owns the other axes.

    A recurrent layer has a state in place of each page.
    """

    values: Leaf
    scales: Leaf | None  # Set for an int8 cache, unless the backend stores them in `values`.


KVCache = tuple[Pages, ...]


class Batch(struct.PyTreeNode):
    """Sequence s owns tokens starts[s]:starts[s + 1]; those from starts[-1] on are padding.

    The fields share one int32 buffer, so that a step needs one transfer.
    """

    buffer: Leaf
    size: int = struct.field(pytree_node=False)
    sequences: int = struct.field(pytree_node=False)
    groups: int = struct.field(pytree_node=False, default=1)  # Each cache group has a page table.
    page_size: int = struct.field(pytree_node=False, default=0)  # Only states do not imply it.
    marks_long: bool = struct.field(pytree_node=False, default=False)  # Whether it has `is_long`.
    ahead: jax.Array | None = None  # [T]: how many later tokens of its image each token sees.

    @classmethod
    def pack(
        cls,
        spans: Sequence[Span],
        size: int,
        sequences: int,
        table_width: int,
        groups: int = 1,
        *,
        page_size: int = 0,
        marks_long: bool = False,
    ) -> "Batch":
        batch = cls(None, size, sequences, groups, page_size, marks_long)
        words = batch._tables_start + groups * sequences * table_width
        batch = batch.replace(buffer=np.zeros(words, np.int32))
        tokens: list[int] = []
        ends = []
        for span in spans:
            tokens += span.tokens
            ends.append(len(tokens))
        for group, table in enumerate(batch._tables):
            entries = table.reshape(-1).data
            for start, span in zip(range(0, len(entries), table_width), spans):
                pages = span.tables[group]
                entries[start : start + len(pages)] = pages
        batch.tokens[: len(tokens)] = tokens
        batch.starts[1:] = ends + [len(tokens)] * (sequences - len(spans))
        batch.lengths[: len(spans)] = [span.length for span in spans]
        if marks_long:
            batch._long_sequences[: len(spans)] = [span.is_long for span in spans]
        return batch

    @property
    def tokens(self) -> Leaf:  # [T]
        return self.buffer[: self.size]

    @property
    def starts(self) -> Leaf:  # [S + 1]
        return self.buffer[self.size :][: self.sequences + 1]

    @property
    def lengths(self) -> Leaf:  # [S]: sequence lengths, including this step's tokens.
        return self.buffer[self.size + self.sequences + 1 :][: self.sequences]

    @property
    def _long_sequences(self) -> Leaf:  # [S]
        return self.buffer[self._tables_start - self.sequences : self._tables_start]

    @property
    def is_long(self) -> jax.Array | None:  # [T]: each token's `Span.is_long`.
        return self._long_sequences[self.sequence_ids] > 0 if self.marks_long else None

    @property
    def _tables_start(self) -> int:
        return self.size + (3 if self.marks_long else 2) * self.sequences + 1

    @property
    def _tables(self) -> Leaf:
        return self.buffer[self._tables_start :].reshape(self.groups, self.sequences, -1)

    @property
    def table(self) -> Leaf:  # [S, pages of the longest sequence]: the page table.
        assert self.groups == 1
        return self.buffer[self._tables_start :].reshape(self.sequences, -1)

    def of_group(self, group: int) -> "Batch":
        """The batch as one cache group's layers see it. A lone table serves every group."""
        if self.groups == 1:
            return self
        parts = [self.buffer[: self._tables_start], self._tables[group].reshape(-1)]
        return self.replace(buffer=jnp.concatenate(parts), groups=1)

    @property
    def live(self) -> jax.Array:  # [T]: false for padding.
        return jnp.asarray(jnp.arange(self.size) < self.starts[-1])

    @property
    def sequence_ids(self) -> jax.Array:  # [T]: the sequence that each token belongs to.
        return jnp.sum(jnp.arange(self.size)[:, None] >= self.starts[None, 1:-1], axis=1)

    @property
    def positions(self) -> jax.Array:  # [T]
        shifts = self.lengths - self.starts[1:]
        return jnp.where(self.live, jnp.arange(self.size) + shifts[self.sequence_ids], 0)
