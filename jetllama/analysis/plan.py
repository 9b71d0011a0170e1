"""Will it fit on this TPU slice, and how fast could it go? The TPU compiler runs without a TPU."""

from dataclasses import dataclass, field, replace

import jax

from jetllama.analysis.chips import Chip, find_topology
from jetllama.analysis.compiled import Findings, inspect
from jetllama.engine import memory, programs
from jetllama.engine.config import EngineConfig
from jetllama.engine.layout import Layout, bucket_for, nbytes
from jetllama.engine.runner import Lowering
from jetllama.engine.source import Source


@dataclass
class SlicePlan:
    """Bytes are per chip. The compiler's findings are None when the model does not fit."""

    topology: str
    chips: int
    batch_size: int
    max_cache_length: int
    fits: bool
    hbm_bytes: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: int  # What the memory plan sets aside: an estimate.
    largest_batch: int
    ceilings: dict[str, float]  # Tokens a second, if only this resource limited a decode step.
    ceiling_tokens_per_s: float
    would_fit_with: list[str] = field(default_factory=list)
    # Of the decode forward pass:
    temp_bytes: int | None = None
    all_reduces: int | None = None
    all_gathers: int | None = None
    pallas_calls: int | None = None
    # Over the decode and the largest prefill pass:
    pool_copies: int | None = None
    dequantized_weights: int | None = None
    prefill: Findings | None = None
    sampling: Findings | None = None


def ceilings(layout: Layout, chip: Chip) -> dict[str, float]:
    """For a full batch whose caches are half full, with everything else perfectly hidden."""
    model, n, batch = layout.model, layout.partition.devices, layout.sequences
    weights = layout.abstract_weights
    multiplied = model.parameters - (0 if model.tied else model.vocab * model.embed)
    attended = model.layers * model.heads * model.head_dim * layout.length
    read = nbytes((weights.layers, weights.head)) / n + layout.cache_bytes / 2
    reduced = (2 * model.layers + 1) * batch * model.embed * layout.backend.dtype.itemsize
    sent = reduced * 2 * (n - 1) / n  # Round a ring.
    seconds = {
        "memory": read / chip.bandwidth,
        "compute": 2 * batch * (multiplied + attended) / n / chip.flops,
        "interconnect": sent / chip.interconnect,
    }
    return {resource: batch / time for resource, time in seconds.items() if time}


def compile_and_inspect(layout: Layout, lowering: Lowering, size: int) -> Findings:
    return inspect(lowering(layout, size).compile(), layout)


def plan(config: EngineConfig, topology: str) -> SlicePlan:
    chip, devices = find_topology(topology)
    source = Source.open(replace(config, random_weights=config.checkpoint_path is None))
    planner = source.planner(devices)
    layout = planner(replace(config, cache_tokens=None))
    limits = ceilings(layout, chip)
    result = SlicePlan(
        topology=topology,
        chips=layout.partition.devices,
        batch_size=layout.sequences,
        max_cache_length=layout.length,
        fits=memory.fits_whole(layout, chip.memory),
        hbm_bytes=chip.memory,
        weight_bytes=layout.weight_bytes,
        cache_bytes=layout.cache_bytes,
        working_bytes=layout.working_bytes,
        largest_batch=memory.largest_batch(config, planner, chip.memory),
        ceilings=limits,
        ceiling_tokens_per_s=min(limits.values()),
    )
    if not result.fits:
        return replace(result, would_fit_with=memory.remedies(config, planner, chip.memory))
    tokens = bucket_for(layout.token_buckets, layout.sequences)
    rows = bucket_for(layout.row_buckets, layout.sequences)
    try:
        decode = prefill = compile_and_inspect(layout, programs.lower_forward, tokens)
        if tokens < layout.token_buckets[-1]:
            prefill = compile_and_inspect(layout, programs.lower_forward, layout.token_buckets[-1])
        sampling = compile_and_inspect(layout, programs.lower_sample, rows)
    except jax.errors.JaxRuntimeError as error:
        if "memory space hbm" not in str(error).lower():
            raise
        advice = ["a smaller --batch_size: the compiler needs more memory than the plan set aside"]
        return replace(
            result, fits=False, largest_batch=layout.sequences - 1, would_fit_with=advice
        )
    return replace(
        result,
        temp_bytes=decode.temp_bytes,
        all_reduces=decode.all_reduces,
        all_gathers=decode.all_gathers,
        pallas_calls=decode.pallas_calls,
        pool_copies=decode.pool_copies + prefill.pool_copies,
        dequantized_weights=decode.dequantized_weights + prefill.dequantized_weights,
        prefill=prefill,
        sampling=sampling,
    )
