"""Write a SmolLM2 Hugging Face folder as an F16 GGUF, so llama.cpp can run the same weights.

pip install gguf safetensors ml_dtypes numpy
hf_to_gguf.py MODEL_DIR out-f16.gguf
llama-quantize out-f16.gguf out-q8_0.gguf Q8_0
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy about bfloat16)
import numpy as np
from safetensors.numpy import load_file


def interleave_rope_pairs(weight: np.ndarray, heads: int) -> np.ndarray:
    """Hugging Face rotates (i, i + d/2); llama.cpp rotates (2i, 2i + 1)."""
    halves = weight.reshape(heads, 2, -1, weight.shape[-1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


def main(folder: Path, out: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.__getitem__))
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocab))]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith("q_proj.weight"):
                weight = interleave_rope_pairs(weight, heads)
            if name.endswith("k_proj.weight"):
                weight = interleave_rope_pairs(weight, kv_heads)
            dtype = np.float32 if weight.ndim == 1 else np.float16
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.astype(dtype))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
