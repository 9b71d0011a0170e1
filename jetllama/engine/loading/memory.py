"""Plans device memory before anything is allocated, and suggests flags if it does not fit."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jetllama.api.config import EngineConfig
from jetllama.engine.cache_size import with_default_length
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError, flag
from jetllama.quantization.schemes import INT4_BLOCKWISE

Planner = Callable[[EngineConfig], Layout]
ConfigChanges = dict[str, Any]  # New values for fields of an `EngineConfig`.
_QUANTIZATION_LEVELS: tuple[ConfigChanges, ...] = (
    {},
    {"quantize_kv_cache": True},
    {"quantize_weights": True, "quantize_kv_cache": True},
    {"quantize_weights": True, "quantize_type": INT4_BLOCKWISE.name, "quantize_kv_cache": True},
)
_MIN_DEFAULT_LENGTH = 1024  # The default sequence length is never cut below this.
_USABLE_ON_CPU = 0.8
_USABLE_ON_ACCELERATOR = 0.96


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**26 else f"{size / 2**20:.1f} MiB"


def _platform(layout: Layout) -> str:
    return str(layout.mesh.devices.flat[0].platform)


def usable(memory: int, layout: Layout) -> int:
    """The bytes of `memory` to plan for. A CPU's is shared with the system and with loading.

    A GPU's `memory` is the share that JAX has claimed, which is 75% of the card by default.
    """
    share = _USABLE_ON_CPU if _platform(layout) == "cpu" else _USABLE_ON_ACCELERATOR
    return int(memory * share)


def pages_that_fit(layout: Layout, memory: int) -> int:
    taken = layout.weight_bytes + layout.state_bytes + layout.working_bytes + layout.prefix_bytes
    return max(0, (usable(memory, layout) - taken) // layout.page_bytes)


def _one_sequence(layout: Layout) -> int:
    """The pages for one sequence, or the fewer that the user has allowed a windowed model."""
    return min(layout.pages_for(1), layout.pages)


def fits_full_batch(layout: Layout, memory: int) -> bool:
    return pages_that_fit(layout, memory) >= layout.pages_for(layout.sequences)


def largest_batch(config: EngineConfig, plan: Planner, memory: int) -> int:
    """The most sequences that can all reach full length; 0 if not even one can."""
    single = plan(replace(config, batch_size=1))
    pages = pages_that_fit(single, memory)
    most = bisect_right(range(1, pages * single.model.layers + 1), pages, key=single.pages_for)
    sizes = range(1, most + 1)
    return bisect_right(
        sizes, False, key=lambda n: not fits_full_batch(plan(replace(config, batch_size=n)), memory)
    )


def _as_flags(changes: ConfigChanges) -> str:
    return " ".join(flag(name, value) for name, value in changes.items())


def _narrower_dtype(config: EngineConfig, plan: Planner, memory: int) -> Iterator[ConfigChanges]:
    """Suggests bfloat16, if float32 is all that keeps the batch from fitting."""
    is_float32 = plan(config).backend.dtype.name == "float32"
    if is_float32 and fits_full_batch(plan(replace(config, dtype="bfloat16")), memory):
        yield {"dtype": "bfloat16"}


def _smaller_batches(config: EngineConfig, plan: Planner, memory: int) -> Iterator[ConfigChanges]:
    """Suggests each level of quantization that fits more sequences than the level before it."""
    best = 0
    for level in _QUANTIZATION_LEVELS:
        try:
            batch = largest_batch(replace(config, **level), plan, memory)
        except ConfigError:  # The checkpoint or the device count rules this scheme out.
            continue
        if best < min(batch, config.batch_size):
            best = batch
            yield level if batch > config.batch_size else {**level, "batch_size": batch}


def _shorter_sequences(config: EngineConfig, plan: Planner, memory: int) -> Iterator[ConfigChanges]:
    """Suggests the greatest length at which the whole batch fits, if there is one."""
    layout = plan(config)

    def shortened(length: int) -> ConfigChanges:
        if (config.context_length or 0) > length:
            return {"max_cache_length": length, "context_length": length}
        return {"max_cache_length": length}

    def too_long(length: int) -> bool:
        return not fits_full_batch(plan(replace(config, **shortened(length))), memory)

    lengths = range(layout.page_size, layout.length + 1, layout.page_size)
    if fitting := bisect_right(lengths, False, key=too_long):
        yield shortened(lengths[fitting - 1])


def remedies(config: EngineConfig, plan: Planner, memory: int) -> list[str]:
    """Sets of flags with which the whole batch would fit. Each has been checked by planning it."""
    kinds = (_narrower_dtype, _smaller_batches, _shorter_sequences)
    found = [changes for kind in kinds for changes in kind(config, plan, memory)]
    return [_as_flags(changes) for changes in found] or ["more devices, or a smaller model"]


def _cut_to_fit(config: EngineConfig, plan: Planner, memory: int) -> Layout:
    """The layout with the largest KV cache that fits, and the default length for that cache."""

    def too_large(tokens: int) -> bool:
        layout = plan(replace(config, cache_tokens=tokens))
        return pages_that_fit(layout, memory) < layout.pages

    wanted = plan(config)
    least = max(min(_MIN_DEFAULT_LENGTH, wanted.length), config.context_length or 0)
    sizes = range(least, wanted.pages * wanted.page_size + 1, wanted.page_size)
    if fitting := bisect_right(sizes, False, key=too_large):
        return plan(replace(config, cache_tokens=sizes[fitting - 1]))
    shared = with_default_length(replace(config, cache_tokens=None), wanted.model)
    return fit(shared, plan, memory, whole=False)  # This refuses, and says what would fit.


def fit(config: EngineConfig, plan: Planner, memory: int | None, whole: bool) -> Layout:
    """Caps the KV cache at what fits, and refuses what cannot run.

    With `whole`, every sequence must be able to reach its full length at once. If
    `max_cache_length` is not set, the default length is cut to fit the cache.
    """
    layout = plan(config)
    if config.max_cache_length is None:
        if whole:
            return fit(with_default_length(config, layout.model), plan, memory, whole=True)
        if memory is not None and pages_that_fit(layout, memory) < layout.pages:
            return _cut_to_fit(config, plan, memory)
    if whole and not layout.has_full_cache:
        raise ConfigError(
            f"JetStream's orchestrator needs the whole cache; drop {flag('cache_tokens')}"
        )
    if whole:
        layout = replace(layout, pages=layout.pages_for(layout.sequences))
    if memory is None:
        return layout
    pages = min(layout.pages, pages_that_fit(layout, memory))
    if pages >= (layout.pages if whole else _one_sequence(layout)):
        return replace(layout, pages=pages)
    if layout.host_pages and config.kv_offloading_size is None:  # Pages in transit take memory.
        return fit(replace(config, kv_offloading_size=0), plan, memory, whole)
    needed = layout if whole else replace(layout, pages=_one_sequence(layout))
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
