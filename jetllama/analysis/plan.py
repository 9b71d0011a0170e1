"""Will it fit on these chips, and how fast could it go? Their compilers run without them."""

from dataclasses import asdict, dataclass, field, replace

import jax

from jetllama.analysis import floors
from jetllama.analysis.chips import Chip, find_topology
from jetllama.analysis.compiled import ProgramStats, inspect
from jetllama.api.config import EngineConfig
from jetllama.engine import programs
from jetllama.engine.cache_size import with_default_length
from jetllama.engine.devices import idle_devices_advice, replica_devices
from jetllama.engine.layout import Layout, bucket_for
from jetllama.engine.loading import memory
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.operations import Lowering


@dataclass
class SlicePlan:
    """The result of `jetllama plan`.

    Bytes are per device, and all else but `ceiling_tokens_per_s` is per replica. The figures from
    compiled programs are None when the model does not fit, or the compiler is missing.
    """

    topology: str
    chips: int
    devices: int  # As many as chips, or twice as many on v7x.
    batch_size: int
    max_cache_length: int
    fits: bool
    hbm_bytes: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: int  # The estimate of working memory that the memory plan sets aside.
    largest_batch: int
    ceilings: dict[str, float]  # Tokens a second, if only this resource limited a decode step.
    floors_ms: dict[str, float]  # The minimum time of each part of a decode step.
    ceiling_tokens_per_s: float  # The throughput of all replicas, from the sum of `floors_ms`.
    data_parallel: int = 1
    # Says how many devices are idle, and which flags would use them.
    idle_devices: str | None = None
    would_fit_with: list[str] = field(default_factory=list)
    missing: str | None = None  # The compiler, and how to install it, if it is not here.
    # Figures for the decode forward pass:
    temp_bytes: int | None = None
    all_reduces: int | None = None
    all_gathers: int | None = None
    pallas_calls: int | None = None
    # Totals for the decode pass and the largest prefill pass:
    cache_copies: int | None = None
    dequantized_weights: int | None = None
    prefill: ProgramStats | None = None
    sampling: ProgramStats | None = None


def _assumed_cached_tokens(layout: Layout) -> int:
    """Throughput ceilings assume that the KV cache is half full."""
    return layout.sequences * layout.length // 2


def decode_floors(layout: Layout, chip: Chip) -> floors.Floors:
    return floors.step_floors(layout, chip, layout.sequences, _assumed_cached_tokens(layout))


def ceilings(layout: Layout, chip: Chip) -> dict[str, float]:
    """The tokens a second that each resource allows, as if the others cost nothing."""
    batch, cached = layout.sequences, _assumed_cached_tokens(layout)
    parts = (
        floors.attention_work(layout, cached, scores=cached),
        floors.matmul_work(layout, batch),
        floors.sampling_work(layout, batch),
    )
    seconds = {
        "memory": sum(part.bytes_read for part in parts) / chip.bandwidth,
        "compute": sum(part.flops for part in parts) / chip.flops,
        "interconnect": decode_floors(layout, chip).all_reduces,
    }
    return {resource: batch / time for resource, time in seconds.items() if time}


def compile_and_inspect(layout: Layout, lowering: Lowering, size: int) -> ProgramStats:
    return inspect(lowering(layout, size).compile(), layout)


def _chips(layout: Layout) -> int:
    devices = list(layout.mesh.devices.flat)
    if devices[0].platform == "gpu":
        return len(devices)
    return len({tuple(device.coords) for device in devices})


def plan(config: EngineConfig, topology: str) -> SlicePlan:
    chip, devices, missing = find_topology(topology)
    loader = ModelLoader.open(replace(config, random_weights=config.checkpoint_path is None))
    config = with_default_length(config, loader.checkpoint.config)
    replicas = config.data_parallel
    planner = loader.planner(replica_devices(devices, replicas, config.tensor_parallel)[0])
    layout = planner(replace(config, cache_tokens=None))
    step_floors = decode_floors(layout, chip)
    result = SlicePlan(
        topology=topology,
        chips=_chips(layout),
        devices=layout.partition.devices,
        batch_size=layout.sequences,
        max_cache_length=layout.length,
        fits=memory.fits_full_batch(layout, chip.memory),
        hbm_bytes=chip.memory,
        weight_bytes=layout.weight_bytes,
        cache_bytes=layout.cache_bytes,
        working_bytes=layout.working_bytes,
        largest_batch=memory.largest_batch(config, planner, chip.memory),
        ceilings=ceilings(layout, chip),
        floors_ms={part: 1e3 * seconds for part, seconds in asdict(step_floors).items()},
        ceiling_tokens_per_s=replicas * layout.sequences / step_floors.total,
        data_parallel=replicas,
        idle_devices=idle_devices_advice(len(devices), replicas, layout.partition.devices),
        missing=missing,
    )
    if not result.fits:
        return replace(result, would_fit_with=memory.remedies(config, planner, chip.memory))
    if missing:
        return result
    tokens = bucket_for(layout.token_buckets, layout.sequences)
    rows = bucket_for(layout.row_buckets, layout.sequences)
    try:
        decode = prefill = compile_and_inspect(layout, programs.lower_forward, tokens)
        if tokens < layout.token_buckets[-1]:
            prefill = compile_and_inspect(layout, programs.lower_forward, layout.token_buckets[-1])
        sampling = compile_and_inspect(layout, programs.lower_sample, rows)
        if config.draft_checkpoint_path:
            _, draft = loader.draft(layout)
            compile_and_inspect(draft, programs.lower_forward, draft.token_buckets[0])
            compile_and_inspect(draft, programs.lower_sample, draft.row_buckets[0])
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
        cache_copies=decode.cache_copies + prefill.cache_copies,
        dequantized_weights=decode.dequantized_weights + prefill.dequantized_weights,
        prefill=prefill,
        sampling=sampling,
    )
