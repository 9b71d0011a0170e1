"""How a matmul is shared among an H100's multiprocessors."""

from typing import NamedTuple

from jetllama.kernels.gpu.packing import CHANNEL_TILES, WGMMA_CHANNELS, GpuWeight
from jetllama.util.arrays import ceil_div, round_up

_MULTIPROCESSORS = 132
_SHARED_MEMORY = 220 << 10  # Of a multiprocessor's 228 KiB. The rest is for barriers and scratch.
_ROW_MULTIPLE = 8  # wgmma takes any multiple of this many rows of x.
MAX_ROWS = 128  # With the widest tile, the accumulator then takes half of a thread's registers.
_DECODE_ROWS = 64  # Up to this many rows, reading the weights takes longer than multiplying.
_MIN_STAGES, _MAX_STAGES = 3, 6
_MIN_STEPS_PER_SPLIT = 4
_ACTIVATION_BYTES = 2
_PARTIAL_SUM_BYTES = 8  # At most a float32, which is written, and then read.
_CHEAP_PARTIAL_SUMS = 1 / 16  # Their bytes, as a share of the weight's.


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
    channels = _choose_channels(weight, rows, row_tiles)
    tiles = row_tiles * weight.padded_channels // channels
    splits = _choose_splits(weight, rows, tiles)
    # In decode, two thread blocks share a multiprocessor, and hide each other's start and end.
    is_shared = rows <= _DECODE_ROWS and tiles * splits > _MULTIPROCESSORS
    stages = _SHARED_MEMORY // (2 if is_shared else 1) // _stage_bytes(weight, rows, channels)
    return Tiling(rows, channels, splits, min(max(stages, _MIN_STAGES), _MAX_STAGES))


def _channel_bytes(weight: GpuWeight) -> int:
    """The bytes of one channel in one step."""
    total = sum(int(array.size * array.dtype.itemsize) for array in weight.step_arrays)
    return total // (weight.count * weight.steps * weight.padded_channels)


def _stage_bytes(weight: GpuWeight, rows: int, channels: int) -> int:
    return channels * _channel_bytes(weight) + rows * weight.depth * _ACTIVATION_BYTES


def _choose_channels(weight: GpuWeight, rows: int, row_tiles: int) -> int:
    """A wider tile reads x from L2 fewer times. The widest is for a prefill with tiles to spare."""
    widest = CHANNEL_TILES[0]
    fits = _MIN_STAGES * _stage_bytes(weight, rows, widest) <= _SHARED_MEMORY
    has_enough_tiles = row_tiles * weight.padded_channels // widest > _MULTIPROCESSORS // 2
    allowed = CHANNEL_TILES[0 if rows > _DECODE_ROWS and fits and has_enough_tiles else 1 :]
    return next(channels for channels in allowed if weight.padded_channels % channels == 0)


def _choose_splits(weight: GpuWeight, rows: int, tiles: int) -> int:
    """Gives each multiprocessor a thread block, and in decode a second if that costs little."""
    if rows > _DECODE_ROWS:
        splits = _MULTIPROCESSORS // tiles
    else:
        cheap_bytes = _CHEAP_PARTIAL_SUMS * weight.steps * _channel_bytes(weight)
        cheap_splits = int(cheap_bytes / (rows * _PARTIAL_SUM_BYTES))
        for_one_each, for_two_each = round(_MULTIPROCESSORS / tiles), 2 * _MULTIPROCESSORS // tiles
        splits = max(for_one_each, min(for_two_each, cheap_splits))
    return max(1, min(splits, weight.steps // _MIN_STEPS_PER_SPLIT))
