"""Everything that a user can set about an engine. Each field is a flag, and a keyword of `LLM`."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jetllama.errors import ConfigError, flag
from jetllama.quantization.schemes import DEFAULT_SCHEME, FP8_BLOCKS, FP8_E4M3, SCHEMES
from jetllama.util.options import check_options, option

DEFAULT_CHECKPOINT = "HuggingFaceTB/SmolLM2-360M-Instruct"
AUTO = "auto"
_DEFAULT_LORAS = 8
_DRAFT_MODEL_TOKENS = 5


@dataclass(frozen=True)
class EngineConfig:
    checkpoint_path: str | None = option(
        None, f"A folder, gs:// path or Hugging Face Hub id. Default: {DEFAULT_CHECKPOINT}."
    )
    _: KW_ONLY
    tokenizer_path: str | None = option(None, "Default: the tokenizer beside the weights.")
    model: str | None = option(
        None, "A preset such as llama-3, checked against the checkpoint; or the checkpoint itself."
    )
    size: str | None = option(None, "The preset's size, such as 8b.")
    random_weights: bool = option(False, "Run the preset's shapes with no download.")
    dtype: str = option(
        AUTO,
        "The type of unquantized weights and cache. `auto` keeps what the checkpoint's own type "
        "holds.",
        among=(AUTO, "bfloat16", "float16", "float32"),
    )
    quantize_weights: bool | None = option(None, "Default: as the checkpoint is stored.")
    quantize_kv_cache: bool = option(False, "Keep the KV cache in int8.")
    quantize_type: str | None = option(
        None,
        f"The weights' scheme. Default: {DEFAULT_SCHEME.name}.",
        among=tuple(SCHEMES),
    )
    batch_size: int = option(16, "The most sequences that run at once.", least=1)
    max_cache_length: int | None = option(
        None,
        "The longest prompt plus answer. Default: the model's limit, or what the cache holds.",
        least=2,
    )
    context_length: int | None = option(
        None, "The longest prompt. Default: all that --max_cache_length allows.", least=1
    )
    max_batch_tokens: int = option(
        512, "The most tokens in a step. Fewer keeps streams smooth beside long prompts.", least=1
    )
    cache_tokens: int | None = option(
        None,
        "The size of the KV cache, as tokens in every layer. Default: 4096 for each of the "
        "batch, and 65536 at least; or the batch size times --max_cache_length.",
        least=1,
    )
    kv_offloading_size: float | None = option(
        None,
        "GiB of each host's memory for prefixes that the KV cache has evicted. Default: on an "
        "accelerator, four times the cache, up to a quarter of that memory; on CPU, 0.",
        least=0,
    )
    tensor_parallel: int | None = option(
        None, "Devices to split the model over. Default: as many as it can use.", least=1
    )
    portable_kernels: bool = option(False, "Use plain XLA in place of jetllama's kernels.")
    speculative_tokens: int = option(
        0,
        "Draft up to this many tokens a step, from the request's own text or by a draft "
        f"model. With such a model the default is {_DRAFT_MODEL_TOKENS}.",
        least=0,
    )
    compile_cache_dir: str | None = option(
        None, "Where compiled programs are kept; empty for nowhere. Default: ~/.cache/jetllama/xla."
    )
    profile_dir: str | None = option(None, "Write a JAX trace of the first 100 steps here.")
    revision: str | None = option(None, "A branch, tag or commit of a Hub model.")
    data_parallel: int = option(
        1, "Replicas of the model, each with its own devices and batch.", least=1
    )
    chat_template: str | None = option(None, "A Jinja file, in place of the checkpoint's template.")
    lora: list[str] | None = option(
        None,
        "A LoRA adapter, as NAME=PATH. Repeat it for more.",
    )
    lora_dir: str | None = option(
        None, "Clients may load adapters from under this folder or gs:// path."
    )
    max_loras: int | None = option(
        None,
        f"The most adapters in one step. Default: as many as are given, up to {_DEFAULT_LORAS}.",
        least=1,
    )
    max_lora_rank: int = option(
        16, "The highest rank that an adapter may have.", least=1, most=1024
    )
    draft_checkpoint_path: str | None = option(
        None, "A small model with the same tokenizer, to draft tokens with."
    )
    max_images: int = option(
        100, "The most images in a conversation. With 0, the vision tower is not loaded.", least=0
    )
    allowed_media_domains: list[str] | None = option(
        None, "A host from which images may be fetched by URL. Repeat it for more."
    )
    enable_prefix_caching: bool = option(
        True, "Whether requests share the pages of a common prefix."
    )
    default_seed: int | None = option(
        None, "Requests with no seed get theirs from this, in the order that they come.", least=0
    )
    default_chat_template_kwargs: str | None = option(
        None, "A JSON object of values for the chat template. A request's own override them."
    )

    def __post_init__(self) -> None:
        if isinstance(self.default_chat_template_kwargs, Mapping):
            as_json = json.dumps(dict(self.default_chat_template_kwargs))
            object.__setattr__(self, "default_chat_template_kwargs", as_json)
        if isinstance(self.lora, Mapping):
            object.__setattr__(self, "lora", [f"{name}={path}" for name, path in self.lora.items()])
        if isinstance(self.lora, str):
            raise ConfigError(f"{flag('lora')} must be a dict, or a list of NAME=PATH")
        check_options(self)
        self.adapter_paths()
        self.template_values()
        if self._model_is_a_location():
            if self.checkpoint_path not in (None, self.model):
                raise ConfigError(
                    f"{flag('model')} and {flag('checkpoint_path')} name two checkpoints; drop one"
                )
            object.__setattr__(self, "checkpoint_path", self.model)
            object.__setattr__(self, "model", None)

    def _model_is_a_location(self) -> bool:
        """No preset has a slash. A bare name is a folder only where a preset would be of no use."""
        if self.model is None:
            return False
        wants_preset = self.checkpoint_path or self.size or self.random_weights
        return "/" in self.model or (not wants_preset and os.path.exists(self.model))

    def adapter_paths(self) -> dict[str, str]:
        """The path of each adapter in `lora`, by its name."""
        paths: dict[str, str] = {}
        for entry in self.lora or ():
            name, _, path = entry.partition("=")
            if not (name and path):
                raise ConfigError(f"{flag('lora')} is {entry!r:.200}; write it as NAME=PATH")
            if name in paths:
                raise ConfigError(f"{flag('lora')} names {name!r:.80} twice")
            paths[name] = path
        return paths

    def template_values(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(values := json.loads(self.default_chat_template_kwargs or "{}"), dict):
                return values
        raise ConfigError(f"{flag('default_chat_template_kwargs')} must be a JSON object")

    @property
    def lora_slots(self) -> int:
        """How many adapters the device has room for. With none, adapters are off."""
        given = _DEFAULT_LORAS if self.lora_dir else min(len(self.lora or ()), _DEFAULT_LORAS)
        return min(self.max_loras or given, self.batch_size)

    @property
    def draft_tokens(self) -> int:
        return self.speculative_tokens or (_DRAFT_MODEL_TOKENS if self.draft_checkpoint_path else 0)

    def refuse_replicas(self, because: str) -> None:
        if self.data_parallel > 1:
            raise ConfigError(f"{flag('data_parallel')} cannot be used {because}")

    def scheme(self, stored: str | None) -> str | None:
        """The weights' scheme, given the checkpoint's own."""
        if self.quantize_weights is False:
            if stored:
                raise ConfigError(
                    f"the checkpoint is stored as {stored}; drop {flag('quantize_weights', False)}"
                )
            return None
        is_that_already = (stored, self.quantize_type) == (FP8_BLOCKS.name, FP8_E4M3.name)
        if stored and self.quantize_type not in (None, stored) and not is_that_already:
            raise ConfigError(
                f"the checkpoint is stored as {stored}, not {self.quantize_type}; drop "
                f"{flag('quantize_type')}, or convert the original checkpoint again"
            )
        default = DEFAULT_SCHEME.name if self.quantize_weights else None
        return stored or self.quantize_type or default
