"""A model in one GGUF file, or split over several."""

import logging
import math
from collections import Counter
from dataclasses import replace
from itertools import dropwhile

import jax
import numpy as np

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    most_common_float_type,
    parsing,
)
from jetllama.checkpoint_convert.readers.gguf.architectures import to_hf_config
from jetllama.checkpoint_convert.readers.gguf.config import ROPE_DIVISORS
from jetllama.checkpoint_convert.readers.gguf.header import (
    GgufTensor,
    Header,
    read_header,
    split_file_names,
)
from jetllama.checkpoint_convert.readers.gguf.locations import locate_tensors, unused_labels
from jetllama.checkpoint_convert.readers.gguf.metadata import Metadata
from jetllama.checkpoint_convert.readers.gguf.vocabulary import TokenizerFolder
from jetllama.checkpoint_convert.readers.gguf.weights import GgufWeight
from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.checkpoint_convert.readers.tensor_files import read_view
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError
from jetllama.models.tensors import Tensor
from jetllama.quantization.array import Matrix
from jetllama.quantization.schemes import BLOCK, DEFAULT_SCHEME, INT8_BLOCKS_F16, Format, Formats
from jetllama.util.files import Folder

logger = logging.getLogger(__name__)


def _read_split_headers(folder: Folder, name: str) -> Header:
    first, *others = (read_header(folder.require(part)) for part in split_file_names(name))
    if (count := first.metadata.get("split.count")) and count != 1 + len(others):
        raise ConfigError(
            f"{name} is one of {count!s:.20} files; they must keep names like NAME-00001-of-00002.gguf"
        )
    for other in others:
        first.tensors.update(other.tensors)
    return first


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's quantizer drops such axes."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _take_column_heads(matrix: Matrix, heads: tuple[int, ...]) -> Matrix:
    """Reorders equal runs of columns. If they are quantized, each run is whole blocks."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf), len(heads), -1).take(heads, 1).reshape(leaf.shape),
        matrix,
    )


class GgufCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, name: str) -> None:
        self.origin = f"{folder.location}/{name}"
        with parsing(name):
            header = _read_split_headers(folder, name)
            metadata = Metadata(header)
            architecture, raw = to_hf_config(metadata)
            self.config = parse_config(raw)
            if divisors := metadata.take_factors(ROPE_DIVISORS):
                rope = replace(self.config.rope, divisors=tuple(divisors))
                self.config = replace(self.config, rope=rope)
            self.side_files = TokenizerFolder(header.metadata, self.config.family.name)
            unused = unused_labels(self.config, metadata["block_count"], header.tensors)
        stored = {label: each for label, each in header.tensors.items() if label not in unused}
        self._locations = locate_tensors(architecture, self.config, stored)
        self._weights = {
            name: self._open(tensor, stored) for name, tensor in self.config.tensors.items()
        }
        check_unread(stored, {each.label for each in self._locations.values()}, "blk.")
        self._widen_mixed_experts()
        self._summarize_schemes()
        self.dtype = most_common_float_type((t.kind.name, t.shape) for t in stored.values())

    def _open(self, tensor: Tensor, tensors: dict[str, GgufTensor]) -> GgufWeight:
        """Checks a tensor's shape and type, and chooses how it is held."""
        label, view, heads, _ = self._locations[tensor.name]
        shape = view.stored_shape(self.config.shape(tensor.name)[1:])
        stored = tensors.get(label)
        if stored is None or _without_leading_ones(stored.shape) != _without_leading_ones(shape):
            found = f"shape {stored.shape}" if stored else "no such tensor"
            raise ConfigError(
                f"{self.origin} should have {label} of shape {shape}, and has {found}"
            )
        weight = GgufWeight.checked(label, stored._replace(shape=shape))
        is_never_quantized = tensor.scheme(DEFAULT_SCHEME) is None
        has_blocks_across_heads = bool(heads and shape[-1] // len(heads) % BLOCK)
        if is_never_quantized or has_blocks_across_heads:
            return weight._replace(scheme=None)
        return weight

    def _widen_mixed_experts(self) -> None:
        """Experts' gate and up projections run as one grouped matmul, so they need one scheme."""
        for array in jax.tree.leaves(self.config.skeleton):
            names = [tensor.name for tensor in array.tensors]
            if array.kind == "experts" and len({self._weights[name].scheme for name in names}) > 1:
                for name in names:
                    self._weights[name] = self._weights[name]._replace(scheme=INT8_BLOCKS_F16)

    def _summarize_schemes(self) -> None:
        """Sets `scheme` to that of most weights, and logs the types that are widened to int8."""
        sizes: Counter[str] = Counter()
        for name, weight in self._weights.items():
            if weight.scheme:
                sizes[weight.scheme.name] += math.prod(self.config.shape(name))
        self.scheme = max(sizes, key=sizes.__getitem__, default=None)
        widened = dict.fromkeys(each.stored for each in self._weights.values() if each.is_widened)
        if counts := Counter(stored.kind.name for stored in widened):
            listed = ", ".join(f"{count} of {kind}" for kind, count in counts.most_common())
            logger.info("Tensors are widened to int8 blocks, and take more memory: %s", listed)

    def stored_formats(self) -> Formats:
        return {name: Format(weight.scheme) for name, weight in self._weights.items()}

    def read(self, name: str, index: Index) -> Matrix:
        weight, (_, view, heads, restore) = self._weights[name], self._locations[name]
        if view.expert:
            view = view.of_matrix()
        if heads:
            whole_rows = read_view(weight, view, (index[0], self.whole(name)[1]))
            return _take_column_heads(whole_rows, heads)[:, index[1]]
        part = read_view(weight, view, index)
        return restore(np.asarray(part, np.float32)) if restore else part
