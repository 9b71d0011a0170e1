"""Trains a small Llama with Tunix's GRPO on CPU. jetllama samples, on the trainer's latest weights.

pip install '.[tunix]'
python examples/grpo.py [STEPS]

The task is to repeat the prompt's digit. The model starts from random weights.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from tunix.models.llama3.model import Llama3, ModelConfig
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

from jetllama.tunix import JetllamaRollout

DIGITS = "0123"
ANSWER_LENGTH = 4
GROUP_SIZE = 16


class CharacterTokenizer:
    """The least that Tunix asks of a tokenizer."""

    CHARACTERS = "_^$=" + DIGITS

    def encode(self, text: str) -> list[int]:
        return [self.CHARACTERS.index(character) for character in text]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.CHARACTERS[token] for token in ids)

    def pad_id(self) -> int:
        return 0

    def bos_id(self) -> int:
        return 1

    def eos_id(self) -> int:
        return 2


def new_model() -> Llama3:
    config = ModelConfig(
        num_layers=2,
        vocab_size=len(CharacterTokenizer.CHARACTERS),
        embed_dim=64,
        hidden_dim=128,
        num_heads=4,
        head_dim=16,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-5,
    )
    return Llama3(config, rngs=nnx.Rngs(params=0))


def train(steps: int) -> list[float]:
    """Returns each step's mean reward."""
    history = []

    def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
        rewards = [
            answer.count(prompt[0]) / ANSWER_LENGTH for prompt, answer in zip(prompts, completions)
        ]
        history.append(float(np.mean(rewards)))
        print(f"step {len(history)}: reward {history[-1]:.2f}, {prompts[0]} {completions[:4]}")
        return rewards

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    cluster = RLCluster(
        actor=new_model(),
        tokenizer=CharacterTokenizer(),
        cluster_config=ClusterConfig(
            role_to_mesh=dict.fromkeys((Role.ACTOR, Role.REFERENCE, Role.ROLLOUT), mesh),
            rollout_engine=JetllamaRollout,
            rollout_config=RolloutConfig(
                max_tokens_to_generate=ANSWER_LENGTH,
                max_prompt_length=4,
                temperature=1.0,
                kv_cache_size=16,
            ),
            training_config=RLTrainingConfig(
                actor_optimizer=optax.adam(3e-3), max_steps=steps, eval_every_n_steps=steps
            ),
        ),
    )
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=GROUP_SIZE, beta=0.0), reward)
    with mesh:
        learner.train(
            [{"prompts": np.array([f"{digit}=" for digit in DIGITS])} for _ in range(steps)]
        )
    return history


if __name__ == "__main__":
    train(int(sys.argv[1]) if sys.argv[1:] else 40)
