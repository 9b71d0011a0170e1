"""Where a GGUF file has each of a model's tensors, and what its converter did to them."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from jetllama.checkpoint_convert.readers.gguf.architectures import Architecture
from jetllama.checkpoint_convert.readers.gguf.header import GgufTensor
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.models.rope import rope_channel_order
from jetllama.models.tensors import Axis, Tensor, View
from jetllama.util.arrays import HostArray

# GGUF's name for each tensor, by ours without the layer. `.weight` or `.bias` follows it.
_LABELS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "head": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "output": "attn_output",
    "after_attention_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_inp_shexp",
    "after_mlp_norm": "post_ffw_norm",
    # Gemma 4's.
    "per_layer_embedding": "per_layer_token_embd",
    "per_layer_projection": "per_layer_model_proj",
    "per_layer_norm": "per_layer_proj_norm",
    "own_input_gate": "inp_gate",
    "own_input_down": "proj",
    "own_input_norm": "post_norm",
    "after_dense_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "after_experts_norm": "post_ffw_norm_2",
    "scale": "layer_output_scale",
}
_SCALE_LABELS = {"router_norm": "ffn_gate_inp.scale", "expert_scales": "ffn_down_exps.scale"}
_DELTA_NET_LABELS = {
    **dict.fromkeys(("query", "key", "value"), "attn_qkv.weight"),
    **{f"{name}_convolution": "ssm_conv1d.weight" for name in ("query", "key", "value")},
    "output_gate": "attn_gate.weight",
    "strength": "ssm_beta.weight",
    "step": "ssm_alpha.weight",
    "log_rates": "ssm_a",
    "step_biases": "ssm_dt.bias",
    "output_norm": "ssm_norm.weight",
    "output": "ssm_out.weight",
}
_FUSIONS = {  # The tensors that a file may have in place of these, which it stacks by rows.
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_up": ("ffn_gate", "ffn_up"),
}
_OF_AN_EXPERT = re.compile(r"(gate|up|down)_(\d+)")
_IN_A_LAYER = re.compile(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)")


class Location(NamedTuple):
    label: str
    view: View
    # If the columns are heads in another order: the file's index of each of our heads.
    column_heads: tuple[int, ...] = ()
    restore: Callable[[HostArray], HostArray] | None = None  # Undoes a change to the values.


def _minus_one(gains: HostArray) -> HostArray:
    return gains - 1


def _log_of_negated(rates: HostArray) -> HostArray:
    """The file has -exp(A_log), which may have underflowed to zero."""
    if not (rates <= 0).all():
        raise ConfigError("this GGUF file's ssm_a has values that are not negative")
    return np.asarray(np.log(np.maximum(-rates, np.finfo(np.float32).tiny)))


@lru_cache(maxsize=8)  # Every layer has the same few.
def _value_head_order(key_heads: int, value_heads: int, size: int) -> tuple[int, ...]:
    """The file's index of each of `size` channels, which the value heads share equally.

    We keep a key head's value heads together. GGUF has every key head's first, and so on.
    """
    channels = np.arange(size).reshape(value_heads // key_heads, key_heads, -1)
    return tuple(channels.swapaxes(0, 1).ravel().tolist())


def _in_delta_net(config: ModelConfig, tensor: Tensor, name: str) -> Location:
    label, rows = _DELTA_NET_LABELS[name], config.shape(tensor.name)[0]
    view = replace(tensor.view, kernel=None) if tensor.view else View(rows)
    if name.startswith(("query", "key")) or name == "output_norm":
        return Location(label, view)
    value_heads = config.settings.linear_num_value_heads
    order = partial(_value_head_order, config.settings.linear_num_key_heads, value_heads)
    if name == "output":
        return Location(label, view, column_heads=order(value_heads))
    restore = _log_of_negated if name == "log_rates" else None
    return Location(label, replace(view, order=order(rows), stride=rows), restore=restore)


def _unfused(architecture: Architecture, config: ModelConfig, tensor: Tensor) -> Location:
    """A tensor's location if the file fuses nothing. Its label lacks the layer."""
    name, rows = tensor.name.rpartition(".")[2], config.shape(tensor.name)[0]
    if ".linear_attn." in tensor.label:
        return _in_delta_net(config, tensor, name)
    if name in _SCALE_LABELS:
        return Location(_SCALE_LABELS[name], View(rows))
    if match := _OF_AN_EXPERT.fullmatch(name):
        expert = int(match[2]), config.size(Axis.EXPERTS)
        return Location(f"ffn_{match[1]}_exps.weight", View(rows, expert=expert))

    kind = name.removesuffix("_bias")
    suffix = ".weight" if kind == name else ".bias"
    if tensor.axes[1:] == (Axis.EXPERTS,):  # Every expert's bias.
        return Location(f"ffn_{kind}_exps.bias", View(rows, transposed=True))
    if ".shared_expert." in tensor.label:
        return Location(f"ffn_{kind}_shexp{suffix}", View(rows))
    if ".q_proj." in tensor.label and tensor.view:  # It may hold gates too, as it does in GGUF.
        return Location(f"attn_q{suffix}", tensor.view)
    if kind == "value" and ".k_proj." in tensor.label:  # One matrix makes keys and values.
        kind = "key"

    order = tensor.view.order if tensor.view else (0,)
    if architecture.interleaved and kind in ("query", "key"):
        order = rope_channel_order(config.head_dim, config.head_dim, interleaved=True)
    return Location(
        architecture.labels.get(kind, _LABELS[kind]) + suffix,
        View(rows, order=order, stride=len(order)),
        restore=_minus_one if architecture.gains_include_one and name.endswith("_norm") else None,
    )


def _fusions(rows: dict[str, int], stored: dict[str, GgufTensor]) -> dict[str, tuple[str, View]]:
    """For each label that the file has fused with others, the fused tensor and its rows there.

    `rows` has the number of rows under each label that the model needs.
    """
    found = {}
    for label in rows.keys() - stored.keys():
        if not (match := _IN_A_LAYER.fullmatch(label)):
            continue
        layer, first_part, suffix = match.groups()
        for fusion, parts in _FUSIONS.items():
            fused = layer + fusion + suffix
            if parts[0] != first_part or fused not in stored:
                continue
            needed = [each for part in parts if (each := layer + part + suffix) in rows]
            total = sum(rows[each] for each in needed)
            if len(needed) < len(parts):  # It may have keys and values that the layer never uses.
                total = max(total, stored[fused].shape[0])
            first = 0
            for each in needed:
                found[each] = fused, View(total, first)
                first += rows[each]
    return found


def locate_tensors(
    architecture: Architecture, config: ModelConfig, stored: dict[str, GgufTensor]
) -> dict[str, Location]:
    """Each tensor's location, by its name. The file may turn out to lack it."""
    locations = {}
    for name, tensor in config.tensors.items():
        location = _unfused(architecture, config, tensor)
        prefix = f"blk.{name.partition('.')[0]}." if tensor.in_layer else ""
        locations[name] = location._replace(label=prefix + location.label)
    fusions = _fusions({each.label: each.view.stored_rows for each in locations.values()}, stored)
    for name, location in locations.items():
        if location.label in fusions:
            label, part = fusions[location.label]
            first = part.first + location.view.first
            view = replace(location.view, stored_rows=part.stored_rows, first=first)
            locations[name] = location._replace(label=label, view=view)
    return locations


def unused_labels(config: ModelConfig, blocks: int, stored: Collection[str]) -> set[str]:
    """The tensors that a file of so many blocks may rightly have, and the model does not need.

    They are the blocks that predict further tokens, and the keys and values of layers that attend
    to another's.
    """
    prefixes = [f"blk.{index}." for index in range(config.layers, blocks)]
    for index in range(config.layers):
        if f"{index}.key" not in config.tensors:
            prefixes += [f"blk.{index}.{name}." for name in ("attn_k", "attn_v", "attn_k_norm")]
    starts = tuple(prefixes)
    return {label for label in stored if label.startswith(starts)}
