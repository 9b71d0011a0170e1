"""The pages of the KV cache that have moved to the host's memory. Each host keeps its own shards."""

from collections import OrderedDict
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

HostPage = tuple[int, int]  # A cache group, and one of its host pages.
_Shards = list[tuple[jax.Device, NDArray[Any]]]


class HostCache:
    """Saving only starts a copy. It is waited for much later, when it has surely arrived."""

    def __init__(self, most_in_transit: int) -> None:
        """Up to `most_in_transit` bytes of each device's memory hold pages that are on their way."""
        self._most_in_transit = most_in_transit
        self._bytes_in_transit = 0
        self._in_transit: OrderedDict[HostPage, list[jax.Array]] = OrderedDict()
        self._arrived: dict[HostPage, list[_Shards]] = {}

    def save(self, page: HostPage, arrays: list[jax.Array]) -> None:
        if page in self._in_transit:
            self._end_transit(page)
        self._arrived.pop(page, None)
        for array in arrays:
            for shard in array.addressable_shards:
                shard.data.copy_to_host_async()
        self._in_transit[page] = arrays
        self._bytes_in_transit += _bytes_per_device(arrays)
        while self._bytes_in_transit > self._most_in_transit:
            oldest = next(iter(self._in_transit))
            self._arrived[oldest] = list(map(_on_host, self._end_transit(oldest)))

    def _end_transit(self, page: HostPage) -> list[jax.Array]:
        arrays = self._in_transit.pop(page)
        self._bytes_in_transit -= _bytes_per_device(arrays)
        return arrays

    def fetch(self, page: HostPage, like: list[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        """The page's arrays, on the device or on their way there. The host keeps its copy."""
        if page in self._in_transit:
            return self._in_transit[page]
        return [
            jax.make_array_from_single_device_arrays(
                each.shape, each.sharding, [jax.device_put(data, device) for device, data in shards]
            )
            for each, shards in zip(like, self._arrived[page], strict=True)
        ]


def _bytes_per_device(arrays: list[jax.Array]) -> int:
    return sum(array.addressable_shards[0].data.nbytes for array in arrays)


def _on_host(array: jax.Array) -> _Shards:
    return [(shard.device, np.asarray(shard.data)) for shard in array.addressable_shards]
