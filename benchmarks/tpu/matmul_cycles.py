"""Counts one blockwise matmul's cycles on a TPU chip, from the compiler's schedule. Needs no TPU.

    python -m benchmarks.tpu.matmul_cycles --topology=v5e-8 --rows=8

It prints one JSON object. The default shape is Llama-3-8B's gate and up on one chip of eight. The
count has all that XLA adds around the kernel, with x and the result in HBM. It is a count and not a
measurement; docs/tpu-speed.md says what it leaves out.
"""

import json
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.tpu.cycles.schedule import dump_to
from jetllama.cli.help import describe
from jetllama.errors import ConfigError
from jetllama.quantization.schemes import INT4_BLOCKWISE, SCHEMES
from jetllama.util.options import check_options, option, parse_flags


@dataclass(frozen=True)
class MatmulFlags:
    topology: str = option("v5e-8", "A v5e or v6e slice, of which one chip is used.")
    scheme: str = option(
        INT4_BLOCKWISE.name,
        "The weight's quantization scheme.",
        among=tuple(name for name in SCHEMES if SCHEMES[name].block),
    )
    rows: int = option(8, "The rows of x: the tokens in a step.", least=1)
    columns: int = option(4096, "The columns of x: the weight's inputs.", least=1)
    channels: int = option(3584, "The weight's outputs.", least=1)
    dma_latency: float = option(0.5, "The assumed DMA latency in microseconds; vary it.", least=0.0)
    outline: bool = option(False, "Print the kernel's loops too, on standard error.")

    def __post_init__(self) -> None:
        check_options(self)


def count(flags: MatmulFlags, dumps: Path) -> dict[str, float]:
    dump_to(dumps)

    import jax

    from jetllama.engine.devices import stay_on_cpu

    stay_on_cpu()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program dumps nothing.

    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    from benchmarks.tpu.cycles.machine import Clock
    from benchmarks.tpu.cycles.program import Counter, Program
    from benchmarks.tpu.cycles.step import HERTZ
    from jetllama.analysis.chips import compilable_topology
    from jetllama.analysis.floors import Work
    from jetllama.engine.layout import nbytes
    from jetllama.kernels.tpu.backend import TpuBackend
    from jetllama.quantization.rounding import abstract_quantized

    chip, devices = compilable_topology(flags.topology)
    if chip not in HERTZ:
        raise ConfigError(f"--topology={flags.topology} cannot be counted; use a v5e or v6e slice")
    clock = Clock(HERTZ[chip], chip.bandwidth, flags.dma_latency * 1e-6)

    backend = TpuBackend(jnp.dtype(jnp.bfloat16))
    mesh = Mesh(devices[:1], ("chip",))
    matmul = jax.shard_map(backend.matmul, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    x = jax.ShapeDtypeStruct((flags.rows, flags.columns), backend.dtype)
    stored = abstract_quantized((flags.channels, flags.columns), SCHEMES[flags.scheme])
    weight = jax.eval_shape(backend.pack, stored)
    program = Program(
        jax.jit(matmul, in_shardings=NamedSharding(mesh, P())).lower(x, weight), dumps
    )
    if flags.outline:
        print(program.kernels()["blockwise_matmul"].outline(), file=sys.stderr)

    counted = Counter(program, clock, collective_seconds=lambda size: 0, operands={}).count()
    cycles = sum(counted.parts().values())
    work = Work(bytes_read=nbytes(stored), flops=2 * flags.rows * flags.columns * flags.channels)
    floor = work.seconds(chip) * clock.hertz
    return {
        "cycles": round(cycles),
        "floor_cycles": round(floor),
        "ratio": round(cycles / floor, 3),
    }


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__, describe([MatmulFlags]), sep="\n")
        return
    try:
        (flags,) = parse_flags([MatmulFlags], sys.argv[1:])
        with tempfile.TemporaryDirectory() as dumps:
            print(json.dumps(asdict(flags) | count(flags, Path(dumps))))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
