"""Checksums of stored data, a chunk at a time, so that a device verifies only what it reads.

They are CRC-32C, which processors compute at about the speed of memory. It finds damage, and is no
defence against someone who can write the files.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import google_crc32c
import numpy as np

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.util.arrays import HostArray, ceil_div, round_up


def digest(data: bytes) -> str:
    return f"{google_crc32c.value(data):08x}"


def _digest_of_array(array: HostArray) -> str:
    """The digest of the array's bytes in C order."""
    return digest(array.view(f"u{array.itemsize}").tobytes())


def _chunks(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Index]:
    for corner in product(*(range(0, size, step) for size, step in zip(shape, chunk))):
        yield tuple(slice(first, first + step) for first, step in zip(corner, chunk))


def chunk_digests(array: HostArray, chunk: Sequence[int]) -> list[str]:
    """The digest of each chunk, in C order of the grid of chunks."""
    return [_digest_of_array(array[index]) for index in _chunks(array.shape, chunk)]


class VerifiedArray:
    """A stored array, whose slices are checked as they are read."""

    def __init__(self, stored: Any, chunk: Sequence[int], digests: Sequence[str]) -> None:
        self.shape: tuple[int, ...] = stored.shape
        self._stored = stored
        self._chunk = chunk
        grid = [ceil_div(size, step) for size, step in zip(self.shape, chunk)]
        self._digests = np.array(digests).reshape(grid)

    def __getitem__(self, index: Index) -> HostArray:
        """Reads whole chunks, as storage must anyway. Raises ValueError if one is damaged."""
        whole, within, grid_index = [], [], []
        for wanted, size, step in zip(index, self.shape, self._chunk):
            start, stop, _ = wanted.indices(size)
            first = start - start % step
            whole.append(slice(first, min(round_up(stop, step), size)))
            within.append(slice(start - first, stop - first))
            grid_index.append(slice(first // step, ceil_div(stop, step)))
        array = self._stored[tuple(whole)].read().result()
        if chunk_digests(array, self._chunk) != self._digests[tuple(grid_index)].ravel().tolist():
            raise ValueError("its checksum differs")
        return np.ascontiguousarray(array[tuple(within)])
