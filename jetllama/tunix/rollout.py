"""Tunix's `BaseRollout`, over an `LLM` that takes the trainer's arrays."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jetllama.api.config import EngineConfig
from jetllama.api.params import SamplingParams
from jetllama.checkpoint_convert.readers.arrays import ArrayCheckpoint
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.errors import ConfigError, RequestError
from jetllama.llm import LLM
from jetllama.runtime.startup import start_replicas
from jetllama.tunix.naming import model_config, named_arrays

_ADAPTER = "actor"
_BATCH_SIZE = 64
_BASE_PARAMS = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))


class _ActorLLM(LLM):
    """It starts from the actor's arrays, and is given token ids, so it needs no checkpoint."""

    def __init__(self, actor: nnx.Module, devices: list[Any], config: EngineConfig) -> None:
        checkpoint = ArrayCheckpoint(
            model_config(actor), named_arrays(nnx.state(actor, _BASE_PARAMS))
        )
        self._use(start_replicas(ModelLoader(config, checkpoint), on_devices=devices))


def _first_seed(key: Any) -> list[int]:
    """Tunix's seed is a key, a number or nothing."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return [0] if key is None else np.ravel(key).tolist()


class JetllamaRollout(BaseRollout):  # type: ignore[misc]
    """Give this class, or a `functools.partial` of it, as `ClusterConfig.rollout_engine`."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        lora_alpha: float | None = None,
        logps_temperature: float | None = None,
        **flags: Any,
    ) -> None:
        """`flags` are those of `LLM`. An actor with LoRA needs `lora_alpha`, which its state lacks.

        `logps_temperature` is that of the learner's loss. GRPO's is the rollout's, which is the
        default, and PPO's is 1.
        """
        self._tokenizer = tokenizer
        self._logps_temperature = logps_temperature or rollout_config.temperature
        self._lora_alpha = lora_alpha
        self._rows_sampled = 0
        self._lock = threading.Lock()
        factors = named_arrays(nnx.state(rollout_actor, nnx.LoRAParam))
        if factors and lora_alpha is None:
            raise ConfigError("the actor has LoRA, so give the rollout engine its `lora_alpha`")
        self._lora = _ADAPTER if factors else None
        longest = rollout_config.max_prompt_length + rollout_config.max_tokens_to_generate
        defaults: dict[str, Any] = {
            "batch_size": _BATCH_SIZE,
            "max_cache_length": max(longest + 1, rollout_config.kv_cache_size),
            "kv_offloading_size": 0,  # No prefix outlives the next update.
        }
        if rollout_config.data_type is not None:
            defaults["dtype"] = np.dtype(rollout_config.data_type).name
        if factors:
            rank = max(len(factor) for label, factor in factors.items() if "lora_A" in label)
            defaults |= {"max_loras": 1, "max_lora_rank": rank}
        self.llm = _ActorLLM(
            rollout_actor, list(mesh.devices.flat), EngineConfig(**defaults | flags)
        )
        if factors:
            self.llm.update_lora(_ADAPTER, factors, alpha=lora_alpha)
        self._unsynced_actor: nnx.Module | None = rollout_actor

    def generate(
        self, prompts: str | list[str], rollout_config: RolloutConfig, **_: Any
    ) -> RolloutOutput:
        """An agent gives one string, which may outgrow `max_prompt_length` in its later turns."""
        self._catch_up_once()
        ids = [self._encode(each) for each in ([prompts] if isinstance(prompts, str) else prompts)]
        longest, most_tokens = max(map(len, ids)), rollout_config.max_tokens_to_generate
        if longest + most_tokens > self.llm.layout.length:
            raise RequestError(
                f"a prompt of {longest} tokens and an answer of {most_tokens} do not fit in "
                f"{self.llm.layout.length}; raise `kv_cache_size` in the config for training"
            )
        width = max(rollout_config.max_prompt_length, longest)
        params = [
            self._params(rollout_config, seed) for seed in self._seeds(rollout_config, len(ids))
        ]
        results = self.llm.generate(ids, params, progress=False, lora=self._lora)
        answers = [result.outputs[0] for result in results]
        logprobs = [
            np.array([each.logprob for each in answer.logprobs], np.float32) for answer in answers
        ]
        stops = params[0].stop_token_ids
        return RolloutOutput(
            text=[
                self._tokenizer.decode([token for token in answer.token_ids if token not in stops])
                for answer in answers
            ],
            logits=None,
            tokens=[np.array(answer.token_ids, np.int32) for answer in answers],
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(prompt)) + prompt for prompt in ids], np.int32
            ),
            logprobs=logprobs,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """As the trainer computes them. Padding is skipped, and gets 0."""
        self._catch_up_once()
        rows = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        is_real = rows != self.pad_id()
        params = SamplingParams(
            max_tokens=0,
            prompt_logprobs=0,
            logprobs_mode="processed",
            temperature=self._logps_temperature,
        )
        sequences = [row[real].tolist() for row, real in zip(rows, is_real)]
        results = self.llm.generate(sequences, params, progress=False, lora=self._lora)
        logps = np.zeros(rows.shape, np.float32)
        for row, real, result in zip(logps, is_real, results):
            row[np.flatnonzero(real)[1:]] = [each.logprob for each in result.prompt_logprobs]
        return jnp.asarray(logps[:, prompt_tokens.shape[1] :])

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Under LoRA, Tunix gives only the factors."""
        if self._lora:
            self.llm.update_lora(_ADAPTER, named_arrays(params), alpha=self._lora_alpha)
        else:
            self.llm.update_weights(named_arrays(params))
        self._unsynced_actor = None

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """Given a model, Tunix would take the weights to be shared, and never send new ones."""

    def _catch_up_once(self) -> None:
        """Tunix restores a checkpoint into the actor after it has made this, and does not send it."""
        with self._lock:
            if (actor := self._unsynced_actor) is not None:
                self.update_params(nnx.state(actor, nnx.LoRAParam if self._lora else nnx.Param))

    def _encode(self, prompt: str) -> list[int]:
        """As Tunix's own sampler does."""
        bos = self._tokenizer.bos_id()
        return list(
            self._tokenizer.dedup_bos_ids(([bos] if bos else []) + self._tokenizer.encode(prompt))
        )

    def _seeds(self, config: RolloutConfig, count: int) -> list[int]:
        """GRPO repeats a prompt, and Tunix never changes its seed, so each row gets a new one."""
        with self._lock:
            first, self._rows_sampled = self._rows_sampled, self._rows_sampled + count
        generator = np.random.default_rng([*_first_seed(config.seed), first])
        seeds: list[int] = generator.integers(2**63, size=count).tolist()
        return seeds

    def _params(self, config: RolloutConfig, seed: int) -> SamplingParams:
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=1.0 if config.top_p is None else config.top_p,
            top_k=config.top_k or 0,
            seed=seed,
            ignore_eos=True,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            logprobs=0,
            logprobs_mode="processed",
        )
