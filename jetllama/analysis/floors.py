"""The least time that each part of a step can take on a chip.

The parts run one after another, so a step's floor is the sum of theirs. Within a part, reading and
multiplying overlap, so its floor is the longer of the two. Every figure is for one device.
"""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from jetllama.analysis.chips import Chip
from jetllama.engine.layout import Layout, nbytes
from jetllama.models.attention import GatedDeltaNet, HeadShape
from jetllama.quantization.vectors import SCALE_BYTES

HOP_SECONDS = 0.5e-6
_RING_LINKS = 2  # Half of the data goes each way round the ring.


@dataclass(frozen=True)
class Floors:
    """The minimum time of each part of a step, in seconds."""

    attention: float
    all_reduces: float
    matmuls: float  # The matmuls inside the layers.
    sampling: float  # The matmul that makes the logits.

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


class Work(NamedTuple):
    bytes_read: float
    flops: float

    def seconds(self, chip: Chip) -> float:
        return max(self.bytes_read / chip.bandwidth, self.flops / chip.flops)


def cached_token_bytes(layout: Layout, shape: HeadShape | None = None) -> int:
    """Bytes of one token's keys and values in one layer, without any padding."""
    kv_heads, head_dim = shape or (layout.model.kv_heads, layout.model.head_dim)
    plain = head_dim * layout.backend.dtype.itemsize
    vector = head_dim + SCALE_BYTES if layout.int8_cache else plain
    return int(2 * vector * max(kv_heads // layout.partition.devices, 1))


def attention_work(layout: Layout, cached_tokens: int, scores: int) -> Work:
    """The work of attention in all layers. `scores` counts one head's query-key pairs.

    A layer with a window or a chunk is charged for at most that much of each sequence in the batch,
    and a recurrent one for reading and writing each sequence's state.
    """
    model, devices = layout.model, layout.partition.devices
    bytes_read = flops = 0.0
    for layer in model.skeleton.layers:
        mixer = layer.attention
        if isinstance(mixer, GatedDeltaNet):
            states = mixer.rule.shape.states(min(layout.sequences, cached_tokens), mixer.key_heads)
            bytes_read += 2 * nbytes(states) / devices
            continue
        shape, seen = model.head_shape(mixer), mixer.window or mixer.chunk
        share = min(1, layout.sequences * seen / cached_tokens) if seen else 1
        bytes_read += share * cached_tokens * cached_token_bytes(layout, shape)
        flops += share * scores * (model.heads // devices) * 4 * shape.head_dim
    return Work(bytes_read, flops)


def matmul_work(layout: Layout, tokens: int) -> Work:
    """The work of the layers' matmuls, assuming that tokens choose experts evenly."""
    model, partition = layout.model, layout.partition
    matrices = [each for each in model.tensors.values() if each.in_layer and len(each.axes) == 2]
    sizes = {each: partition.parameters_per_device(each) for each in matrices}

    def weights_used(by_tokens: int) -> float:
        return sum(size * model.usage_probability(each, by_tokens) for each, size in sizes.items())

    held = nbytes(layout.abstract_weights.layers) / partition.devices
    return Work(held * weights_used(tokens) / sum(sizes.values()), 2 * tokens * weights_used(1))


def sampling_work(layout: Layout, rows: int) -> Work:
    devices = layout.partition.devices
    weights = layout.model.vocab * layout.model.embed
    return Work(nbytes(layout.abstract_weights.head) / devices, 2 * rows * weights / devices)


def links_used(layout: Layout) -> int:
    """How many of a chip's links an all-reduce keeps busy.

    The compiled program calls them colors. There are three if the chips span three axes.
    """
    coordinates = [device.coords for device in layout.mesh.devices.flat]
    return max(_RING_LINKS, sum(len(set(axis)) > 1 for axis in zip(*coordinates)))


def all_reduce_seconds(
    size: int,
    devices: int,
    chip: Chip,
    *,
    links: int = _RING_LINKS,
    hop_seconds: float = HOP_SECONDS,
) -> float:
    """The time of one all-reduce of `size` bytes on each device, as a synchronous ring.

    Each device's share goes round once to be summed, and once more to be handed out. On larger
    slices XLA goes round one axis after another, which sends as many bytes in fewer hops.
    """
    hops = 2 * (devices - 1)
    return hops * (size / devices / (links * chip.link_bandwidth) + hop_seconds)


def step_floors(
    layout: Layout,
    chip: Chip,
    tokens: int,
    cached_tokens: int,
    *,
    sampled_rows: int | None = None,
    scores: int | None = None,
) -> Floors:
    """The floors of a step of `tokens`, whose sequences' lengths add up to `cached_tokens`.

    The defaults are a decode step's, in which every token is sampled and every cached token meets
    one query. All-reduces are charged for their bytes alone, since latency could be hidden.
    """
    reduced = tokens * layout.model.embed * layout.backend.dtype.itemsize
    all_reduce = all_reduce_seconds(
        reduced, layout.partition.devices, chip, links=links_used(layout), hop_seconds=0
    )
    if sampled_rows is None:
        sampled_rows = min(tokens, layout.sequences)
    return Floors(
        attention=attention_work(layout, cached_tokens, scores or cached_tokens).seconds(chip),
        all_reduces=(2 * layout.model.layers + 1) * all_reduce,
        matmuls=matmul_work(layout, tokens).seconds(chip),
        sampling=sampling_work(layout, sampled_rows).seconds(chip),
    )
