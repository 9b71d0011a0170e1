"""TPU chips, from Google's published figures, and the slices that Cloud TPU sells."""

from dataclasses import dataclass
from typing import Any

from jetllama.engine.devices import keep_libtpu_local
from jetllama.errors import ConfigError, first_line


@dataclass(frozen=True)
class Chip:
    memory: int
    bandwidth: float  # Bytes a second.
    flops: float  # bfloat16. Activations are never int8, so the int8 rate does not apply.
    interconnect: float  # Bytes a second that a chip can send, over all its links.


CHIPS = {
    "v4": Chip(32 << 30, 1200e9, 275e12, 270e9),
    "v5e": Chip(16 << 30, 819e9, 197e12, 180e9),
    "v5p": Chip(95 * 10**9, 2765e9, 459e12, 540e9),
    "v6e": Chip(32 * 10**9, 1638e9, 918e12, 360e9),
}
# The number in a v4 or v5p name counts cores, two to a chip.
_GRIDS_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}
_GRIDS_3D = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4"}
TOPOLOGIES = {
    f"{chip}-{count}": grid
    for chip in CHIPS
    for count, grid in (_GRIDS_2D if chip.endswith("e") else _GRIDS_3D).items()
}


def find_topology(name: str) -> tuple[Chip, list[Any]]:
    """The slice's devices can be compiled for, though they are not here."""
    name = name.strip().lower().replace("v5litepod", "v5e")
    if name not in TOPOLOGIES:
        raise ConfigError(f"--topology={name} is not known; use one of {', '.join(TOPOLOGIES)}")
    keep_libtpu_local()
    from jax.experimental.topologies import get_topology_desc

    chip, grid = name.split("-")[0], TOPOLOGIES[name]
    options: dict[str, Any] = {"chip_config_name": "megacore"} if chip == "v4" else {}
    if grid == "1x1":
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        return CHIPS[chip], list(get_topology_desc(f"{chip}:{grid}", "tpu", **options).devices)
    except RuntimeError as error:
        raise ConfigError(
            f"the TPU compiler is needed ({first_line(error)}): pip install 'jetllama[tpu]', on x86-64 Linux"
        ) from error
