"""Chips, from their makers' published figures and libtpu's, and the machines that they come in."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any, NamedTuple

from jetllama.engine.devices import quiet_absent_accelerators
from jetllama.errors import ConfigError, first_line

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chip:
    """One device's figures. A v7x chip is two devices, which each have half of it."""

    memory: int  # Bytes of HBM that programs may use, which is less than is installed.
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
    # JAX claims 75% of a card. NVLink's 450 GB/s counts as a ring's two links.
    "h100": Chip(int(0.75 * 79.1 * _GIB), bandwidth=3350e9, flops=989e12, link_bandwidth=225e9),
}
# The number in a v4, v5p or v7x name counts cores, two to a chip.
_GRIDS_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_GRIDS_3D = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}
_CARDS = {"h100": "1", "h100-2": "2", "h100-4": "4", "h100-8": "8"}
TOPOLOGIES = {
    f"{chip}-{count}": grid
    for chip in CHIPS
    if chip.startswith("v")
    for count, grid in (_GRIDS_2D if chip.endswith("e") else _GRIDS_3D).items()
} | _CARDS


class Topology(NamedTuple):
    chip: Chip
    devices: list[Any]
    missing: str | None = None  # If set, the devices cannot be compiled for, and this says why.


@dataclass(frozen=True)
class _PlannedDevice:
    """As much of a device as a memory plan needs."""

    id: int
    platform: str
    coords: tuple[int, ...]
    core_on_chip: int
    compute_capability: str | None
    device_kind = "planned"
    process_index = 0


def _planned_devices(chip: str, grid: str) -> list[_PlannedDevice]:
    platform, capability = ("gpu", "9.0") if chip == "h100" else ("tpu", None)
    axes = [range(int(size)) for size in f"{grid}x1x1".split("x")[:3]]
    cores = range(2 if chip == "v7x" else 1)
    return [
        _PlannedDevice(number, platform, (x, y, z), core, capability)
        for number, (z, y, x, core) in enumerate(product(*reversed(axes), cores))
    ]


@cache  # Devices from two descriptions do not compare equal.
def h100_devices(count: int) -> list[Any]:
    """Cards that XLA can compile for. It needs JAX's CUDA plugin and `ptxas`, and no card."""
    from jax.experimental.topologies import get_topology_desc

    quiet_absent_accelerators()
    target = (files("jetllama.analysis") / "h100.textproto").read_text()
    described = get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}")
    return list(described.devices)


def _tpu_devices(chip: str, grid: str) -> list[Any]:
    from jax.experimental.topologies import get_topology_desc

    quiet_absent_accelerators()
    options: dict[str, Any] = {"chip_config_name": "megacore"} if chip == "v4" else {}
    if grid == "1x1":
        options["chips_per_host_bounds"] = (1, 1, 1)
    described = f"{'tpu7x' if chip == 'v7x' else chip}:{grid}"
    return list(get_topology_desc(described, "tpu", **options).devices)


def find_topology(name: str) -> Topology:
    """A machine's chip and devices. With its compiler, programs compile without the hardware."""
    name = name.strip().lower().replace("v5litepod", "v5e").replace("tpu7x", "v7x")
    name = "h100" if name == "h100-1" else name
    if name not in TOPOLOGIES:
        raise ConfigError(f"--topology={name} is not known; use one of {', '.join(TOPOLOGIES)}")
    chip, grid = name.split("-")[0], TOPOLOGIES[name]
    try:
        devices = h100_devices(int(grid)) if name in _CARDS else _tpu_devices(chip, grid)
    except (RuntimeError, NotImplementedError) as error:
        logger.debug("No compiler for %s: %s", name, first_line(error))
        compiler, extra = ("GPU", "gpu-compiler") if name in _CARDS else ("TPU", "tpu")
        missing = f"the {compiler} compiler: pip install 'jetllama[{extra}]', on x86-64 Linux"
        return Topology(CHIPS[chip], _planned_devices(chip, grid), missing)
    return Topology(CHIPS[chip], devices)


def compilable_topology(name: str) -> tuple[Chip, list[Any]]:
    """For work that is of no use without the compiler."""
    chip, devices, missing = find_topology(name)
    if missing:
        raise ConfigError(f"this needs {missing}")
    return chip, devices
