"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter does."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# The offsets of a block's float16 numbers. Its other bytes can be anything.
FLOAT16_OFFSETS = {Kind.Q4_K: (0, 2), Kind.Q5_K: (0, 2), Kind.Q6_K: (208,), Kind.IQ4_NL: (0,)}


def quantized(weight, kind):
    """Quantizes a weight, or makes random blocks of its scale where `gguf` cannot quantize."""
    if kind not in FLOAT16_OFFSETS:
        return gguf.quantize(weight, kind)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weight.view(np.uint32)[0, 0])
    blocks = random.integers(0, 256, (len(weight), weight.shape[1] // block, size), np.uint8)
    scale = {Kind.IQ4_NL: 1e-3, Kind.Q6_K: 1e-4}.get(kind, 3e-4)
    for offset, factor in zip(FLOAT16_OFFSETS[kind], (1, 8)):
        halves = random.uniform(0.5, 1, (*blocks.shape[:2], 1)) * scale * factor
        blocks[..., offset : offset + 2] = halves.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def _add_shape(writer, config):
    heads = config["num_attention_heads"]
    rope = config["rope_parameters"]
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1))
    for key, add in {
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "layer_norm_eps": writer.add_layer_norm_eps,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "use_parallel_residual": writer.add_parallel_residual,
    }.items():
        if config.get(key) is not None:
            add(config[key])
    return size


def add_tokenizer(writer, folder, pre="gpt-2"):
    content = json.loads((folder / "tokenizer.json").read_text())
    added = {each["content"]: each for each in content["added_tokens"]}
    ids = content["model"]["vocab"] | {name: each["id"] for name, each in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[added[t]["special"]] if t in added else 1 for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(folder, path, architecture="llama", kind_of=lambda name: Kind.F32, edit=None, **options):
    """Writes a GGUF file, and returns its dequantized weights under Hugging Face's labels."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture, **options)
    size = _add_shape(writer, config)
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    dequantized = {}
    for label, weight in load_file(folder / "model.safetensors").items():
        name = names.get_name(label, try_suffixes=(".weight", ".bias"))
        order = np.arange(len(weight))
        if architecture in ("llama", "granite", "smollm3") and name.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):
            order = order.reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
        if "attn_qkv" in name:
            order = order.reshape(-1, 3, size).swapaxes(0, 1).ravel()
        shift = architecture.startswith("gemma") and "norm" in name
        kind = kind_of(name) if weight.ndim == 2 else Kind.F32
        data = quantized(weight[order] + shift, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        dequantized[label] = gguf.dequantize(data, kind)[np.argsort(order)] - shift
    if edit:
        edit(writer)
    finish(writer)
    return dequantized
