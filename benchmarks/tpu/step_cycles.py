"""Counts one step's cycles on a TPU slice, from the compiler's schedule. Needs no TPU or weights.

    python -m benchmarks.tpu.step_cycles --model=llama-3 --size=8b --topology=v5e-8 \\
        --batch_size=256 --max_cache_length=2048 --quantize_weights --quantize_kv_cache

The figures are counts and not measurements; docs/tpu-speed.md says what they leave out.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.tpu.cycles.schedule import dump_to
from jetllama.api.config import EngineConfig
from jetllama.cli.flags import OutputFlags
from jetllama.cli.help import describe
from jetllama.errors import ConfigError
from jetllama.util.options import check_options, option, parse_flags


@dataclass(frozen=True)
class CountFlags:
    topology: str = option("v5e-8", "A v5e or v6e slice.")
    context: int = option(
        1024, "Lengths spread evenly from half to 1.5 times this; 0 for no decoding.", least=0
    )
    prefill_tokens: int = option(0, "The length of a prompt prefilled in the same step.", least=0)
    dma_latency: float = option(0.5, "The assumed DMA latency in microseconds; vary it.", least=0.0)
    sampling: str = option(
        "temperature",
        "What the requests ask for. `truncated` adds top-k and a top-p of 0.9 to a temperature.",
        among=("none", "greedy", "temperature", "truncated"),
    )
    layers: int | None = option(None, "Keep only this many layers, to compile sooner.", least=1)
    peer: str | None = option(None, "An unzipped tpu-inference wheel, to count vLLM's kernels.")
    outline: bool = option(False, "Print each kernel's loops and the costliest instructions.")

    def __post_init__(self) -> None:
        check_options(self)


GROUPS = (EngineConfig, CountFlags, OutputFlags)


def count(engine: EngineConfig, flags: CountFlags, output: OutputFlags, dumps: Path) -> None:
    dump_to(dumps)

    import jax

    from jetllama.engine.devices import stay_on_cpu

    stay_on_cpu()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program dumps nothing.

    from benchmarks.tpu.cycles import report
    from benchmarks.tpu.cycles.step import Step
    from jetllama.engine.loading.model_loader import ModelLoader

    loader = ModelLoader.open(replace(engine, random_weights=engine.checkpoint_path is None))
    model = loader.checkpoint.config
    step = Step.of(
        engine,
        replace(model, layers=flags.layers or model.layers),
        loader.checkpoint.scheme,
        topology=flags.topology,
        context=flags.context,
        prompt=flags.prefill_tokens,
        dump_folder=dumps,
    )
    peer = Path(flags.peer) if flags.peer else None
    figures = report.count(step, flags.dma_latency * 1e-6, flags.sampling, peer)
    if flags.outline:
        print(report.outline(step, flags.dma_latency * 1e-6, flags.sampling), file=sys.stderr)
    output.show(*report.present(figures))


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__, describe(GROUPS), sep="\n")
        return
    try:
        engine, flags, output = parse_flags(GROUPS, sys.argv[1:])
        with tempfile.TemporaryDirectory() as dumps:
            count(engine, flags, output, Path(dumps))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
