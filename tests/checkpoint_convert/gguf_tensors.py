"""The names, layouts and values that llama.cpp's converter gives a model's tensors."""

import re

import gguf
import numpy as np

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
INTERLEAVED = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
WITH_ONE_ADDED = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")
RENAMED = {  # The ends of the labels that the `gguf` package cannot map, and GGUF's names.
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "moe.input_linear.weight": "ffn_gate_up_exps.weight",
    **{f"experts.{name}_proj.weight": f"ffn_{name}_exps.weight" for name in ("gate", "up", "down")},
    "experts.w1.weight": "ffn_gate_exps.weight",
    "experts.w2.weight": "ffn_down_exps.weight",
    "experts.w3.weight": "ffn_up_exps.weight",
}
ALWAYS_FUSED = {
    "qwen35": {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    },
    "gemma4": {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")},
}
FUSED_ON_REQUEST = {"attn_qkv": ("attn_q", "attn_k", "attn_v")} | ALWAYS_FUSED["gemma4"]


def _text_model(tensors):
    """The text model's tensors, with experts that are apart stacked."""
    found, apart = {}, {}
    for label, tensor in tensors.items():
        label = label.replace("language_model.", "")
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", label):
            apart.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        elif not re.search("vision|visual|projector", label):
            found[label] = tensor
    return found | {label: np.stack([x[n] for n in sorted(x)]) for label, x in apart.items()}


def _name(label, names):
    for end, name in RENAMED.items():
        if label.endswith(end):
            return f"blk.{label.split('.')[2]}.{name}"
    return names.get_name(label, try_suffixes=(".weight", ".bias"))


def _swapped(tensor, *sizes):
    """Splits the rows into four axes of these sizes, and swaps the middle two."""
    return tensor[np.arange(len(tensor)).reshape(sizes).swapaxes(1, 2).ravel()]


def _with_value_heads_tiled(part, tensor, config):
    key_heads = config["linear_num_key_heads"]
    sizes = 1, key_heads, config["linear_num_value_heads"] // key_heads, -1
    if part in ("attn_qkv", "ssm_conv1d"):
        first = 2 * key_heads * config["linear_key_head_dim"]
        return np.concatenate([tensor[:first], _swapped(tensor[first:], *sizes)]).squeeze()
    if part in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return _swapped(tensor, *sizes)
    return _swapped(tensor.T, *sizes).T if part == "ssm_out" else tensor


def _rearranged(name, tensor, architecture, config):
    if not name.startswith("blk."):
        return tensor
    part, heads = name.split(".")[2], config["num_attention_heads"]
    if architecture in INTERLEAVED and part in ("attn_q", "attn_k"):
        size = config.get("head_dim") or config["hidden_size"] // heads
        return _swapped(tensor, -1, 2, size // 2, 1)
    if architecture == "gptneox" and part == "attn_qkv":
        return _swapped(tensor, 1, heads, 3, -1)
    if architecture == "gpt2":
        return tensor.T
    if architecture in ("llama4", "gpt-oss") and tensor.ndim == 3:
        return tensor.swapaxes(1, 2)
    if architecture.startswith("qwen35"):
        return _with_value_heads_tiled(part, tensor, config)
    return tensor


def _fuse(tensors, fusion, parts):
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        names = [first.replace(parts[0], part) for part in parts]
        if all(name in tensors for name in names):
            rows = [tensors.pop(name) for name in names]
            tensors[first.replace(parts[0], fusion)] = np.concatenate(rows, int(rows[0].ndim == 3))


def laid_out(tensors, architecture, config, fuse):
    """Hugging Face's tensors under GGUF's names, with their elements where GGUF has them."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    found = {}
    for label, tensor in _text_model(tensors).items():
        name = _name(label, names)
        tensor = _rearranged(name, tensor, architecture, config)
        if "gate_up" not in name:
            found[name] = tensor
            continue
        in_turn = architecture == "gpt-oss"
        halves = (tensor[:, ::2], tensor[:, 1::2]) if in_turn else np.split(tensor, 2, axis=1)
        found |= {name.replace("gate_up", x): half for x, half in zip(("gate", "up"), halves)}
    fusions = ALWAYS_FUSED.get(architecture, {}) | (FUSED_ON_REQUEST if fuse else {})
    for fusion, parts in fusions.items():
        _fuse(found, fusion, parts)
    return {name: np.ascontiguousarray(tensor) for name, tensor in found.items()}


def changed(values, name, architecture):
    if name.endswith("ssm_a"):
        return -np.exp(values)
    if architecture in WITH_ONE_ADDED and "norm" in name and "ssm" not in name:
        return values + 1
    return values
