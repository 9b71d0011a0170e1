"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter does."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file

from tests.checkpoint_convert import gguf_metadata, gguf_tensors

# llama.cpp never quantizes these matrices.
KEPT_AS_FLOATS = ("ffn_gate_inp", "ssm_conv1d", "position_embd", ".bias")
# The offsets of a block's float16 numbers. Its other bytes can be anything.
FLOAT16_OFFSETS = {Kind.Q4_K: (0, 2), Kind.Q5_K: (0, 2), Kind.Q6_K: (208,), Kind.IQ4_NL: (0,)}


def quantized(weight, kind):
    """Quantizes a weight, or makes random blocks of its scale where `gguf` cannot quantize."""
    if kind not in FLOAT16_OFFSETS:
        return gguf.quantize(weight, kind)
    if weight.ndim == 3:
        return np.stack([quantized(expert, kind) for expert in weight])
    block, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weight.view(np.uint32)[0, 0])
    blocks = random.integers(0, 256, (len(weight), weight.shape[1] // block, size), np.uint8)
    scale = {Kind.IQ4_NL: 1e-3, Kind.Q6_K: 1e-4}.get(kind, 3e-4)
    for offset, factor in zip(FLOAT16_OFFSETS[kind], (1, 8)):
        halves = random.uniform(0.5, 1, (*blocks.shape[:2], 1)) * scale * factor
        blocks[..., offset : offset + 2] = halves.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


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


def write(
    folder, path, architecture="llama", kind_of=lambda _: Kind.F32, edit=None, fuse=False, **options
):
    """Writes a GGUF file, and returns its dequantized weights under Hugging Face's labels.

    With `fuse`, it fuses all that the converter's options can.
    """
    config = gguf_metadata.read_config(folder)
    writer = gguf.GGUFWriter(path, architecture, **options)
    gguf_metadata.add(writer, config)
    add_tokenizer(writer, folder)

    # The layout is worked out on each weight's index, so that it can be run backwards too.
    weights = load_file(folder / "model.safetensors")
    values = np.concatenate([weight.ravel() for weight in weights.values()], dtype=np.float32)
    runs = np.split(np.arange(len(values)), np.cumsum([each.size for each in weights.values()]))
    indices = {label: run.reshape(weights[label].shape) for label, run in zip(weights, runs)}
    for name, index in gguf_tensors.laid_out(indices, architecture, config, fuse).items():
        if index.ndim == 1 or any(part in name for part in KEPT_AS_FLOATS):
            writer.add_tensor(name, gguf_tensors.changed(values[index], name, architecture))
            continue
        kind = kind_of(name)
        data = quantized(values[index], kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        values[index] = gguf.dequantize(data, kind)
    if edit:
        edit(writer)
    finish(writer)
    return {label: values[index] for label, index in indices.items()}
