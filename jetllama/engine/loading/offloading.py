"""How many evicted pages of the KV cache may be kept in the host's memory."""

import jax

from jetllama.api.config import EngineConfig
from jetllama.engine.layout import Layout
from jetllama.engine.loading.memory import gib
from jetllama.errors import ConfigError, flag
from jetllama.kernels.cpu import limits

_DEFAULT_TIMES_THE_CACHE = 4
_DEFAULT_SHARE_OF_HOST = 0.25
_LARGEST_SHARE_OF_HOST = 0.8


def bytes_per_host_page(layout: Layout) -> int:
    """Each host keeps the shards of its own devices. A page comes with its share of the states."""
    per_device = layout.page_bytes + layout.state_bytes // layout.pages
    return per_device * max(layout.partition.devices // jax.process_count(), 1)


def host_pages(config: EngineConfig, layout: Layout) -> int:
    """One replica's `Layout.host_pages`. A CPU has none by default: its cache is that same memory."""
    page_in_each_replica = bytes_per_host_page(layout) * config.data_parallel
    if config.kv_offloading_size is not None:
        return int(config.kv_offloading_size * 2**30) // page_in_each_replica
    if layout.mesh.devices.flat[0].platform == "cpu":
        return 0
    most = int(_DEFAULT_SHARE_OF_HOST * limits.memory_bytes()) // page_in_each_replica
    return min(_DEFAULT_TIMES_THE_CACHE * layout.pages, most)


def check_fits_this_host(config: EngineConfig) -> None:
    host_memory = limits.memory_bytes()
    if (config.kv_offloading_size or 0) * 2**30 > _LARGEST_SHARE_OF_HOST * host_memory:
        raise ConfigError(
            f"{flag('kv_offloading_size', config.kv_offloading_size)} is in GiB, and this host has "
            f"{gib(host_memory)} in all; lower it"
        )
