"""Rollouts beside Tunix's own sampler, on SmolLM2-135M in float32, rounds interleaved.

pip install '.[tunix]'
python -m benchmarks.peers.tunix_rollouts

No token ends an answer, so both make the same number. Our prefix cache is emptied before each round.
"""

import argparse
import time
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from jetllama.tunix import JetllamaRollout
from jetllama.util.tables import markdown_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = ModelConfig(
    num_layers=30,
    vocab_size=49152,
    embed_dim=576,
    hidden_dim=1536,
    num_heads=9,
    head_dim=64,
    num_kv_heads=3,
    rope_theta=100_000,
    norm_eps=1e-5,
    weight_tying=True,
)
PROMPTS = [
    f"A farmer has {7 + n} fields, and keeps {13 * n + 4} sheep in each. How many sheep are there? Explain."
    for n in range(8)
    for _ in range(8)
]
UNUSED_TOKEN = 16  # <empty_output>


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max_prompt_length", type=int, default=RolloutConfig.max_prompt_length)
    parser.add_argument("--max_tokens", type=int, default=RolloutConfig.max_tokens_to_generate)
    options = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = TokenizerAdapter(AutoTokenizer.from_pretrained(folder))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    actor = create_model_from_safe_tensors(folder, SHAPE, mesh, jnp.float32)
    length = options.max_prompt_length + options.max_tokens
    config = RolloutConfig(
        options.max_tokens,
        max_prompt_length=options.max_prompt_length,
        kv_cache_size=length,
        eos_tokens=[UNUSED_TOKEN],
        return_logprobs=True,
    )
    ours = JetllamaRollout(
        rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=config
    )
    cache = CacheConfig(length, SHAPE.num_layers, SHAPE.num_kv_heads, SHAPE.head_dim)
    engines = {"jetllama": ours, "Tunix's sampler": VanillaRollout(actor, tokenizer, cache)}
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + options.rounds):  # The first one compiles.
        ours.update_params(nnx.state(actor))
        for name, engine in engines.items():
            start = time.perf_counter()
            tokens = sum(map(len, engine.generate(PROMPTS, config).tokens))
            rates[name].append(tokens / (time.perf_counter() - start))
    rows = [
        [name, f"{median(each[1:]):.0f}", f"{median(np.divide(rates['jetllama'], each)[1:]):.2f}"]
        for name, each in rates.items()
    ]
    print(markdown_table([["Engine", "Tokens a second", "Our ratio"], *rows]))


if __name__ == "__main__":
    main()
