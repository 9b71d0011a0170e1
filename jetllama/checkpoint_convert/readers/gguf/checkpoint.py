"""A model in one GGUF file, or split over several."""

import logging
import math
from collections import Counter
from dataclasses import replace

import numpy as np

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    most_common_float_type,
    parsing,
)
from jetllama.checkpoint_convert.readers.gguf.config import to_hf_config
from jetllama.checkpoint_convert.readers.gguf.header import (
    GgufTensor,
    Header,
    read_header,
    split_file_names,
)
from jetllama.checkpoint_convert.readers.gguf.vocabulary import TokenizerFolder
from jetllama.checkpoint_convert.readers.gguf.weights import GgufWeight
from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.checkpoint_convert.readers.tensor_files import read_view
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError
from jetllama.models.rope import rope_channel_order
from jetllama.models.tensors import Tensor, View
from jetllama.quantization.array import Matrix
from jetllama.quantization.schemes import Format, Formats
from jetllama.util.files import Folder

logger = logging.getLogger(__name__)
_LABELS = {  # GGUF's name for each tensor, by our name without the layer.
    "embedding": "token_embd",
    "head": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "output": "attn_output",
    "after_attention_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "after_mlp_norm": "post_ffw_norm",
}
_FUSED = ("query", "key", "value")  # Their order in `attn_qkv`.
_MAX_HEAD_DIM = 4096  # A limit, since tables of head_dim are made before shapes are checked.
_ROPE_DIVISORS = "rope_freqs.weight"


def _read_split_headers(folder: Folder, name: str) -> Header:
    first, *others = (read_header(folder.require(part)) for part in split_file_names(name))
    if (count := first.metadata.get("split.count")) and count != 1 + len(others):
        raise ConfigError(
            f"{name} is one of {count!s:.20} files; they must keep names like NAME-00001-of-00002.gguf"
        )
    for other in others:
        first.tensors.update(other.tensors)
    return first


class GgufCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, name: str) -> None:
        self.origin = f"{folder.location}/{name}"
        with parsing(name):
            header = _read_split_headers(folder, name)
            self._architecture, raw = to_hf_config(header)
            if raw["num_hidden_layers"] > len(header.tensors):
                raise ConfigError(f"{name} has too few tensors for its layers; download it again")
            if not 0 < raw["head_dim"] <= _MAX_HEAD_DIM:
                raise ConfigError(f"{name} has heads of {raw['head_dim']}; download it again")
            self.config = parse_config(raw)
            self._take_rope_divisors(header.tensors.pop(_ROPE_DIVISORS, None))
            self.side_files = TokenizerFolder(header.metadata, self.config.family.name)
        self._weights: dict[str, tuple[GgufWeight, View | None]] = {}
        labels = {self._locate(tensor, header) for tensor in self.config.tensors.values()}
        check_unread(header.tensors, labels, "blk.")
        self._summarize_schemes()
        self.dtype = most_common_float_type((t.kind.name, t.shape) for t in header.tensors.values())

    def _take_rope_divisors(self, stored: GgufTensor | None) -> None:
        if stored is None:
            return
        rope = self.config.rope
        pairs = (rope.turned or self.config.head_dim) // 2
        if stored.shape != (pairs,):
            raise ConfigError(f"tensor {_ROPE_DIVISORS} has shape {stored.shape}, not {(pairs,)}")
        divisors = np.asarray(GgufWeight.checked(_ROPE_DIVISORS, stored).read((slice(0, pairs),)))
        if not (divisors > 0).all():
            raise ConfigError(f"tensor {_ROPE_DIVISORS} has values that are not above 0")
        self.config = replace(self.config, rope=replace(rope, divisors=tuple(divisors.tolist())))

    def _locate(self, tensor: Tensor, header: Header) -> str:
        """Records a tensor's GGUF weight and its rows there, and returns its GGUF name."""
        config = self.config
        layer, _, name = tensor.name.rpartition(".")
        kind = name.removesuffix("_bias")
        rows, *columns = config.shape(tensor.name)
        label, view = _LABELS[kind], None
        if tensor.view:  # Hugging Face fuses Q, K and V by head, and GGUF as three whole matrices.
            label = "attn_qkv"
            first = _FUSED.index(kind) * rows
            view = replace(tensor.view, first=first, stride=config.head_dim)
        elif self._architecture.interleaved and kind in ("query", "key"):
            order = rope_channel_order(config.head_dim, config.head_dim, interleaved=True)
            view = View(rows, order=order, stride=config.head_dim)
        label = (
            (f"blk.{layer}." if layer else "") + label + (".weight" if kind == name else ".bias")
        )
        stored = header.tensors.get(label)
        expected = (view.stored_rows if view else rows, *columns)
        if stored is None or stored.shape != expected:
            found = f"shape {stored.shape}" if stored else "no such tensor"
            raise ConfigError(
                f"{self.origin} should have {label} of shape {expected}, and has {found}"
            )
        self._weights[tensor.name] = GgufWeight.checked(label, stored), view
        return label

    def _summarize_schemes(self) -> None:
        """Sets `scheme` to that of most weights, and logs the types that are widened to int8."""
        sizes: Counter[str] = Counter()
        widened: Counter[str] = Counter()
        for name, (weight, _) in self._weights.items():
            if weight.scheme:
                sizes[weight.scheme.name] += math.prod(self.config.shape(name))
            if weight.is_widened:
                widened[weight.stored.kind.name] += 1
        self.scheme = max(sizes, key=sizes.__getitem__, default=None)
        if widened:
            listed = ", ".join(f"{count} of {kind}" for kind, count in widened.most_common())
            logger.info("Tensors are widened to int8 blocks, and take more memory: %s", listed)

    def stored_formats(self) -> Formats:
        return {name: Format(weight.scheme) for name, (weight, _) in self._weights.items()}

    def read(self, name: str, index: Index) -> Matrix:
        part = read_view(*self._weights[name], index)
        if self._architecture.gains_include_one and name.endswith("_norm"):
            return np.asarray(part, np.float32) - 1
        return part
