"""A checkpoint whose heads are as wide as an accelerator's kernels need. Writing it needs no torch."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from jetllama.checkpoint_convert.readers.hugging_face import parse_config

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}


def write_small_llama(folder, **changes):
    """Attention outweighs the embedding in its hidden states, so a wrong cache changes its tokens."""
    config = CONFIG | changes
    model = parse_config(config)
    rng = np.random.default_rng(1)
    tensors = {}
    for name, tensor in model.tensors.items():
        shape = model.shape(name)
        gain = 4 if name.endswith(("output", "head")) else 1
        noise = rng.standard_normal(shape, np.float32) * gain / shape[-1] ** 0.5
        tensors[tensor.label] = noise if len(shape) > 1 else np.ones(shape, np.float32)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, range(256))), []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
