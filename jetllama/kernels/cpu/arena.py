"""Memory for weights, end to end on huge pages, which JAX then uses without a copy.

Decoding reads every weight once a token, and on small pages much of that time goes to address
translation. A chunk is unmapped when its last array is freed.
"""

import math
import mmap
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 256 << 20
_lock = threading.Lock()
_free: NDArray[np.uint32] = np.empty(0, np.uint32)


def allocate(shape: tuple[int, ...]) -> NDArray[np.uint32]:
    """An array of words. Each must be whole cache lines, so that the next is aligned too."""
    global _free
    count = math.prod(shape)
    with _lock:
        if count > len(_free):
            size = max(count * _free.itemsize, _CHUNK_BYTES)
            chunk = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Only Linux has MADV_HUGEPAGE.
                chunk.madvise(mmap.MADV_HUGEPAGE)
            _free = np.frombuffer(chunk, np.uint32)
        taken, _free = _free[:count], _free[count:]
    return taken.reshape(shape)


def end_chunk() -> None:
    """Later arrays get another chunk, so that they do not keep these ones' memory."""
    global _free
    with _lock:
        _free = np.empty(0, np.uint32)
