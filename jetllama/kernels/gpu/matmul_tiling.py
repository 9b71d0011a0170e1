"""How a matmul is shared among an H100's multiprocessors."""

from typing import NamedTuple

from jetllama.kernels.gpu.packing import CHANNEL_TILES, WGMMA_CHANNELS, GpuWeight
from jetllama.util.arrays import ceil_div, round_up

_MULTIPROCESSORS = 132
_SHARED_MEMORY = 220 << 10  # Of a multiprocessor's 228 KiB. The rest is for barriers and scratch.
_ROW_MULTIPLE = 8  # wgmma takes any multiple of this many rows of x.
MAX_ROWS = 128  # With the widest tile, the accumulator then takes half of a thread's registers.
_DECODE_ROWS = 64  # Up to this many rows, reading the weights takes longer than multiplying.
_DECODE_CHANNELS = 128
_MIN_STAGES, _MAX_STAGES = 3, 6
_MIN_STEPS_PER_SPLIT = 4
_CHEAP_PARTIAL_SUMS = 1 / 16  # Their bytes, written and read, as a share of the weight's.


class Tiling(NamedTuple):
    """A thread block multiplies `rows` of x by `channels` of the weight, over one split."""

    rows: int
    channels: int
    splits: int  # The parts that the steps are cut into (split-K). Each gives a partial sum.
    stages: int  # The steps that shared memory holds at once.

    @property
    def warpgroups(self) -> int:
        """Two share the channels, so that one can dequantize while the other multiplies."""
        return min(2, self.channels // WGMMA_CHANNELS)


def tile_rows(rows: int) -> int:
    """The rows in each of the fewest equal tiles that hold `rows`."""
    return round_up(ceil_div(rows, ceil_div(rows, MAX_ROWS)), _ROW_MULTIPLE)


def choose_tiling(weight: GpuWeight, rows: int, row_tiles: int) -> Tiling:
    """The tiling for about `row_tiles` tiles of x, each of `rows` rows."""
    channel_bytes = sum(array.size * array.dtype.itemsize for array in weight.step_arrays) // (
        weight.count * weight.steps * weight.padded_channels
    )

    def stage_bytes(channels: int) -> int:
        return int(channels * channel_bytes + rows * weight.depth * 2)

    def tiles(channels: int) -> int:
        return row_tiles * weight.padded_channels // channels

    def suits(channels: int) -> bool:
        if weight.padded_channels % channels:
            return False
        if channels <= _DECODE_CHANNELS:
            return True
        fits = _MIN_STAGES * stage_bytes(channels) <= _SHARED_MEMORY
        return rows > _DECODE_ROWS and fits and 2 * tiles(channels) > _MULTIPROCESSORS

    channels = next(filter(suits, CHANNEL_TILES))

    # Splitting gives each multiprocessor a thread block, and a second if that costs little.
    partial_sum_bytes = 2 * 4 * rows
    cheap_splits = int(_CHEAP_PARTIAL_SUMS * weight.steps * channel_bytes / partial_sum_bytes)
    for_one_each = round(_MULTIPROCESSORS / tiles(channels))
    for_two_each = 2 * _MULTIPROCESSORS // tiles(channels)
    splits = max(for_one_each, min(for_two_each, cheap_splits))
    splits = max(1, min(splits, weight.steps // _MIN_STEPS_PER_SPLIT))

    # In decode, two thread blocks share a multiprocessor, and hide each other's start and end.
    shared = rows <= _DECODE_ROWS and tiles(channels) * splits > _MULTIPROCESSORS
    stages = _SHARED_MEMORY // (2 if shared else 1) // stage_bytes(channels)
    return Tiling(rows, channels, splits, min(max(stages, _MIN_STAGES), _MAX_STAGES))
