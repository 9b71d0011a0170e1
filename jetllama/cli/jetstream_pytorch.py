"""jetstream-pytorch's flags, so that its command lines work here."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any

from jetllama.errors import ConfigError
from jetllama.util.options import check_options, fill, option

logger = logging.getLogger(__name__)
_THEIR_DEFAULT_LENGTH = 1024  # jetstream-pytorch's default input and output length.
_OUR_NAMES = {
    "model_id": "checkpoint_path",
    "override_batch_size": "batch_size",
    "max_input_length": "context_length",
    "override_max_cache_length": "max_cache_length",
    "internal_use_random_weights": "random_weights",
    "internal_jax_compilation_cache_dir": "compile_cache_dir",
    "profiling_output": "profile_dir",
}
_UNUSED_SWITCHES = (
    *("enable_model_warmup", "shard_on_batch", "quantize_activation", "profiling_prefill"),
    *("ragged_mha", "ring_buffer", "flash_attention", "generate_cache_stacked"),
    *("new_cache_stacked", "lazy_cache_update"),
    *("internal_use_local_tokenizer", "internal_use_tiny_model"),
)
_UNUSED_VALUES = (
    *("threads", "prometheus_port", "working_dir", "platform", "sharding_config"),
    *("max_decode_length", "starting_position", "quantize_exclude_layers"),
    *("paged_attention_total_num_pages", "paged_attention_page_size"),
    "benchmark_save_offline_result_to_file",
    "internal_jax_persistent_cache_min_entry_size_bytes",
    "internal_jax_persistent_cache_min_compile_time_secs",
)


@dataclass(frozen=True)
class TranslatedFlags:
    """The jetstream-pytorch flags that have an equivalent here."""

    model_id: str | None = option(None, "--checkpoint_path.")
    override_batch_size: int | None = option(None, "--batch_size.", least=1)
    max_input_length: int | None = option(None, "--context_length.", least=1)
    max_output_length: int | None = option(None, "With the input's, --max_cache_length.", least=1)
    override_max_cache_length: int | None = option(None, "--max_cache_length, if above 0.")
    hf_token: str | None = option(None, "$HF_TOKEN.")
    bf16_enable: bool | None = option(None, "--dtype.")
    sampling_algorithm: str | None = option(
        None, "Which of the next two applies.", among=("greedy", "weighted", "nucleus", "topk")
    )
    topk: int | None = option(None, "--top_k.")
    nucleus_topp: float | None = option(None, "--top_p.")
    internal_use_random_weights: bool | None = option(None, "--random_weights.")
    internal_jax_compilation_cache_dir: str | None = option(None, "--compile_cache_dir.")
    profiling_output: str | None = option(None, "--profile_dir.")

    def __post_init__(self) -> None:
        check_options(self)


def _unused(name: str, kind: type) -> tuple[str, type, Any]:
    return name, kind, option(None, "Has no effect.")


Flags = make_dataclass(
    "Flags",
    [_unused(name, bool) for name in _UNUSED_SWITCHES]
    + [_unused(name, str) for name in _UNUSED_VALUES],
    bases=(TranslatedFlags,),
    frozen=True,
)


def rename(given: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the jetstream-pytorch flags that differ from ours only in name."""
    fill(TranslatedFlags, given)  # Checks them under the names that the user wrote.
    renamed = dict(given)
    for theirs, ours in _OUR_NAMES.items():
        value = renamed.pop(theirs, None)
        if value in (None, "", -1):  # jetstream-pytorch uses "" and -1 for "unset".
            continue
        if renamed.setdefault(ours, value) != value:
            raise ConfigError(f"--{theirs} and --{ours} are one setting, and differ; drop one")
    return renamed


def _sampling(theirs: TranslatedFlags, temperature: float) -> dict[str, Any]:
    match theirs.sampling_algorithm:
        case "greedy":
            return {"temperature": 0.0}
        case "weighted":
            return {"temperature": temperature}
        case "topk":
            return {"temperature": temperature, "top_k": theirs.topk or 0}
        case "nucleus":
            return {"temperature": temperature, "top_p": theirs.nucleus_topp or 0.0}
    return {}


def apply(given: Mapping[str, Any]) -> dict[str, Any]:
    """Derives our flags from the other jetstream-pytorch flags, and warns of ignored ones."""
    theirs: TranslatedFlags = fill(TranslatedFlags, given)
    implied: dict[str, Any] = {}
    if theirs.max_output_length:
        longest_prompt = given.get("context_length", _THEIR_DEFAULT_LENGTH)
        implied["max_cache_length"] = longest_prompt + theirs.max_output_length
    if theirs.bf16_enable is False:
        implied["dtype"] = "float32"
    if theirs.hf_token:
        os.environ["HF_TOKEN"] = theirs.hf_token
    unused = [*_UNUSED_SWITCHES, *_UNUSED_VALUES]
    if theirs.sampling_algorithm != "topk":
        unused.append("topk")
    if theirs.sampling_algorithm != "nucleus":
        unused.append("nucleus_topp")
    if ignored := [f"--{name}" for name in given if name in unused]:
        logger.warning("These jetstream-pytorch flags have no effect here: %s", ", ".join(ignored))
    return {**implied, **given, **_sampling(theirs, given.get("temperature", 1.0))}
