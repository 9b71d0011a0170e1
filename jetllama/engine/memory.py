"""Decides, before anything is allocated, what fits on a device, and what would."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from jetllama.engine.config import EngineConfig
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError

Planner = Callable[[EngineConfig], Layout]


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**26 else f"{size / 2**20:.1f} MiB"


def _platform(layout: Layout) -> str:
    return str(layout.mesh.devices.flat[0].platform)


def usable(memory: int, layout: Layout) -> int:
    """A CPU's memory is shared with the system and with loading; an accelerator's is ours.

    A GPU's `memory` is the share that JAX has claimed, which is 75% of the card by default.
    """
    return int(memory * (0.8 if _platform(layout) == "cpu" else 0.96))


def pages_that_fit(layout: Layout, memory: int) -> int:
    room = usable(memory, layout) - layout.weight_bytes - layout.working_bytes - layout.prefix_bytes
    return max(0, room // (layout.cache_bytes // layout.pages))


def fits_whole(layout: Layout, memory: int) -> bool:
    return pages_that_fit(layout, memory) >= layout.sequences * layout.table_width


def largest_batch(config: EngineConfig, plan: Planner, memory: int) -> int:
    """The most sequences that can all reach full length; 0 if not even one can."""
    single = plan(replace(config, batch_size=1))
    sizes = range(1, pages_that_fit(single, memory) // single.table_width + 1)
    return bisect_right(
        sizes, False, key=lambda n: not fits_whole(plan(replace(config, batch_size=n)), memory)
    )


def remedies(config: EngineConfig, plan: Planner, memory: int) -> list[str]:
    """Flags with which the whole batch would fit."""
    int8 = {"quantize_weights": True, "quantize_kv_cache": True}
    changes = {
        "": {},
        "--quantize_kv_cache": {"quantize_kv_cache": True},
        "--quantize_weights --quantize_kv_cache": int8,
        "--quantize_weights --quantize_type=int4_blockwise --quantize_kv_cache": {
            **int8,
            "quantize_type": "int4_blockwise",
        },
    }
    found, best = [], 0
    for flags, change in changes.items():
        try:
            batch = largest_batch(replace(config, **change), plan, memory)  # type: ignore[arg-type]
        except ConfigError:  # The checkpoint or the device count rules this scheme out.
            continue
        if best < min(batch, config.batch_size):
            best = min(batch, config.batch_size)
            found.append(f"{flags} --batch_size={batch}".strip() if batch == best else flags)
    layout = plan(config)
    pages = pages_that_fit(replace(layout, queued_prefixes=0), memory)  # Those shrink too.
    if length := pages // (config.batch_size + layout.queued_prefixes) * layout.page_size:
        found.append(f"--max_cache_length={min(length, layout.length)}")
    return found or ["more devices, or a smaller model"]


def fit(config: EngineConfig, plan: Planner, memory: int | None, whole: bool) -> Layout:
    """Caps the pool at what fits, unless it must be `whole`; refuses what cannot run."""
    layout = plan(config)
    if whole and not layout.whole_pool:
        raise ConfigError("JetStream's orchestrator needs the whole cache; drop --cache_tokens")
    if memory is None:
        return layout
    pages = min(layout.pages, pages_that_fit(layout, memory))
    if pages >= (layout.pages if whole else layout.table_width):
        return replace(layout, pages=pages)
    needed = layout if whole else replace(layout, pages=layout.table_width)
    parts = f"weights {gib(needed.weight_bytes)}, cache {gib(needed.cache_bytes)}"
    if needed.queued_prefixes:
        parts += (
            f", {needed.queued_prefixes} prompts queued by JetStream {gib(needed.prefix_bytes)}"
        )
    limit = f"{gib(usable(memory, layout))} is usable"
    if _platform(layout) == "gpu":
        limit += " (JAX takes 75% of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise)"
    raise ConfigError(
        f"this needs {gib(needed.total_bytes)} on each device ({parts}) and {limit}; "
        f"it would fit with {'; or '.join(remedies(config, plan, memory))}"
    )
