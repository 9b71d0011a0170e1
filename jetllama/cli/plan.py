"""`jetllama plan`."""

from dataclasses import asdict, dataclass

from jetllama.api.config import EngineConfig
from jetllama.cli.flags import OutputFlags
from jetllama.util.options import option


@dataclass(frozen=True)
class PlanFlags:
    topology: str = option(
        "v5e-8", "A Cloud TPU slice, such as v5e-8 or v6e-4; or h100, h100-2 or h100-8."
    )


GROUPS = (EngineConfig, PlanFlags, OutputFlags)


def run(engine: EngineConfig, flags: PlanFlags, output: OutputFlags) -> None:
    from jetllama.analysis.plan import plan
    from jetllama.engine.devices import stay_on_cpu
    from jetllama.engine.loading.memory import gib

    stay_on_cpu()
    p = plan(engine, flags.topology)
    rows = [
        ("Per chip" if p.devices == p.chips else "Per device, two to a chip", ""),
        ("usable HBM", gib(p.hbm_bytes)),
        ("weights", gib(p.weight_bytes)),
        ("KV cache", gib(p.cache_bytes)),
        ("set aside for working memory", gib(p.working_bytes)),
    ]
    if p.temp_bytes is not None and p.prefill and p.sampling:
        rows += [
            ("temporaries: decode", f"{p.temp_bytes / 2**20:.0f} MiB"),
            ("temporaries: prefill", f"{p.prefill.temp_bytes / 2**20:.0f} MiB"),
            ("temporaries: sampling", f"{p.sampling.temp_bytes / 2**20:.0f} MiB"),
            ("all-reduces: decode", str(p.all_reduces)),
            ("all-reduces: sampling, over all its branches", str(p.sampling.all_reduces)),
            ("Pallas calls: decode", str(p.pallas_calls)),
            ("copies of the cache", str(p.cache_copies)),
            ("dequantized copies of weights", str(p.dequantized_weights)),
        ]
    rows += [("largest batch that fits", str(p.largest_batch))]
    for part, milliseconds in p.floors_ms.items():
        rows.append((f"floor of a decode step: {part.replace('_', '-')}", f"{milliseconds:.2f} ms"))
    verdict = "Fits" if p.fits else "Does not fit"
    title = f"{verdict} on {p.topology}: batch {p.batch_size} x {p.max_cache_length} over {p.chips} chip(s)."
    if p.data_parallel > 1:
        title += f"\nThat is for each of {p.data_parallel} replicas."
    if p.idle_devices:
        title += f"\n{p.idle_devices}."
    if p.missing:
        title += f"\nNothing was compiled. That needs {p.missing}."
    if p.fits:
        title += (
            f"\nCeiling: {p.ceiling_tokens_per_s:,.0f} tokens/s with caches half full. "
            "That is the sum of the floors below: a bound, not a measurement."
        )
    else:
        title += f"\nIt would fit with {'; or '.join(p.would_fit_with)}."
    output.show(asdict(p), title, rows)
