"""The real Tunix, with jetllama as its rollout engine. `make test-tunix` runs these."""

import runpy
from importlib import import_module

import jax
import numpy as np
import pytest
from flax import nnx

from jetllama import ConfigError, RequestError
from tests.processes import ROOT

pytest.importorskip("tunix", reason="needs an environment of its own; see `make test-tunix`")

import qwix
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.common import compute_per_token_logps
from tunix.rl.rollout.base_rollout import RolloutConfig

from jetllama.tunix import JetllamaRollout

pytestmark = [pytest.mark.slow, pytest.mark.one_size_of_step]
EXAMPLE = runpy.run_path(str(ROOT / "examples/grpo.py"))
CONFIG = RolloutConfig(
    max_tokens_to_generate=6, max_prompt_length=8, temperature=0.7, kv_cache_size=32
)
SHAPE = {"num_layers": 2, "vocab_size": 8, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4}
SHAPE |= {"head_dim": 16, "num_kv_heads": 2, "rope_theta": 100, "norm_eps": 1e-5}


def new_actor(name, **changes):
    module = import_module(f"tunix.models.{name.lower()}.model")
    return getattr(module, name)(module.ModelConfig(**SHAPE | changes), rngs=nnx.Rngs(params=0))


def new_rollout(actor, devices=1, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[-devices:]), ("tp",))
    tokenizer = TokenizerAdapter(EXAMPLE["CharacterTokenizer"]())
    return JetllamaRollout(
        rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=CONFIG, **options
    )


def train_at_random(actor, rollout, kind):
    rng = np.random.default_rng(0)
    state = jax.tree.map(
        lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype), nnx.state(actor, kind)
    )
    nnx.update(actor, state)
    if rollout:
        with jax.transfer_guard_device_to_host("disallow_explicit"):  # As Tunix has it on CPU.
            rollout.update_params(state, (kind,))


def assert_logprobs_are_the_trainers(actor, rollout):
    output = rollout.generate(["0=", "1230="] * 32, CONFIG)
    assert len({tuple(tokens) for tokens in output.tokens[::2]}) > 1
    prompts = output.left_padded_prompt_tokens
    assert prompts[0].tolist() == [0, 0, 0, 0, 0, 1, 4, 3]
    answers = np.array([np.pad(tokens, (0, 6 - len(tokens))) for tokens in output.tokens])
    expected = compute_per_token_logps(*nnx.split(actor), prompts, answers, 0, 2, temperature=0.7)
    # The trainer masks a pad token even if it was drawn, so only what comes before one can agree.
    compared = np.cumprod(answers != 0, axis=1) > 0
    drawn = np.array([np.pad(each, (0, 6 - len(each))) for each in output.logprobs])
    assert compared.sum() > 20
    for found in (drawn, rollout.get_per_token_logps(prompts, answers)):
        assert np.abs(found - expected)[compared].max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "devices"),
    [("Llama3", {}, 1), ("Llama3", {"weight_tying": True}, 2), ("Qwen2", {}, 1), ("Qwen3", {}, 1)],
)
def test_logprobs_are_the_trainers_after_an_update(name, changes, devices):
    actor = new_actor(name, **changes)
    rollout = new_rollout(actor, devices)
    train_at_random(actor, rollout, nnx.Param)
    assert_logprobs_are_the_trainers(actor, rollout)


def test_under_lora_only_the_factors_are_sent():
    base = new_actor("Llama3")
    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=6.0)
    actor = qwix.apply_lora_to_model(base, provider, **base.get_model_input(), rngs=nnx.Rngs(0))
    with pytest.raises(ConfigError, match="lora_alpha"):
        new_rollout(actor)
    rollout = new_rollout(actor, lora_alpha=6.0)
    train_at_random(actor, rollout, nnx.LoRAParam)
    assert_logprobs_are_the_trainers(actor, rollout)


def test_a_checkpoint_that_is_restored_into_the_actor_reaches_the_first_rollout():
    actor = new_actor("Llama3")
    rollout = new_rollout(actor)
    train_at_random(actor, None, nnx.Param)
    assert_logprobs_are_the_trainers(actor, rollout)


def test_an_agent_gives_one_string_that_may_outgrow_max_prompt_length():
    rollout = new_rollout(new_actor("Llama3"))
    output = rollout.generate("0123" * 3, CONFIG)
    assert output.left_padded_prompt_tokens.tolist() == [[1, *[4, 5, 6, 7] * 3]]
    assert len(output.text) == 1
    with pytest.raises(RequestError, match="kv_cache_size"):
        rollout.generate("0123" * 7, CONFIG)


def test_old_logprobs_can_be_at_the_temperature_of_ppos_loss():
    actor = new_actor("Llama3")
    prompts, answers = np.array([[0, 1, 4, 3]]), np.array([[5, 6, 7]])
    found = new_rollout(actor, logps_temperature=1.0).get_per_token_logps(prompts, answers)
    expected = compute_per_token_logps(*nnx.split(actor), prompts, answers, 0, 2)
    assert np.abs(found - expected).max() < 1e-3


def test_grpo_raises_its_reward():
    rewards = EXAMPLE["train"](40)
    assert np.mean(rewards[:3]) < 0.3 and np.mean(rewards[-3:]) > 0.6
