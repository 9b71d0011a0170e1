"""TPU chips, from Google's published figures and libtpu's, and the slices that Cloud TPU sells."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from jetllama.engine.devices import quiet_absent_accelerators
from jetllama.errors import ConfigError, first_line


@dataclass(frozen=True)
class Chip:
    """One device's figures. A v7x chip is two devices, which each have half of it."""

    memory: int  # Bytes of HBM that libtpu lets programs use, which is less than is installed.
    bandwidth: float  # Bytes a second.
    flops: float  # The bfloat16 rate. Activations are never int8, so that rate does not apply.
    link_bandwidth: float  # Bytes a second, one way, on one link to a neighbouring chip.


_GIB = 1 << 30
CHIPS = {
    "v4": Chip(int(30.75 * _GIB), bandwidth=1200e9, flops=275e12, link_bandwidth=45e9),
    "v5e": Chip(int(15.75 * _GIB), bandwidth=819e9, flops=197e12, link_bandwidth=45e9),
    "v5p": Chip(int(95.74 * _GIB), bandwidth=2765e9, flops=459e12, link_bandwidth=90e9),
    "v6e": Chip(int(31.25 * _GIB), bandwidth=1638e9, flops=918e12, link_bandwidth=90e9),
    "v7x": Chip(int(94.75 * _GIB), bandwidth=3700e9, flops=1155e12, link_bandwidth=90e9),
}
# The number in a v4, v5p or v7x name counts cores, two to a chip.
_GRIDS_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_GRIDS_3D = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}
TOPOLOGIES = {
    f"{chip}-{count}": grid
    for chip in CHIPS
    for count, grid in (_GRIDS_2D if chip.endswith("e") else _GRIDS_3D).items()
}


@cache  # Devices from two descriptions do not compare equal.
def h100_devices(count: int) -> list[Any]:
    """Cards that XLA can compile for. It needs JAX's CUDA plugin and `ptxas`, and no card."""
    from jax.experimental.topologies import get_topology_desc

    quiet_absent_accelerators()
    target = (files("jetllama.analysis") / "h100.textproto").read_text()
    described = get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}")
    return list(described.devices)


def find_topology(name: str) -> tuple[Chip, list[Any]]:
    """A slice's chip and devices. Programs can be compiled for these without the hardware."""
    name = name.strip().lower().replace("v5litepod", "v5e").replace("tpu7x", "v7x")
    if name not in TOPOLOGIES:
        raise ConfigError(f"--topology={name} is not known; use one of {', '.join(TOPOLOGIES)}")
    quiet_absent_accelerators()
    from jax.experimental.topologies import get_topology_desc

    chip, grid = name.split("-")[0], TOPOLOGIES[name]
    options: dict[str, Any] = {"chip_config_name": "megacore"} if chip == "v4" else {}
    if grid == "1x1":
        options["chips_per_host_bounds"] = (1, 1, 1)
    described = f"{'tpu7x' if chip == 'v7x' else chip}:{grid}"
    try:
        return CHIPS[chip], list(get_topology_desc(described, "tpu", **options).devices)
    except RuntimeError as error:
        raise ConfigError(
            f"the TPU compiler is needed ({first_line(error)}): pip install 'jetllama[tpu]', on x86-64 Linux"
        ) from error
