"""A command's `--help`: its flags in sections, with those that most people need first."""

import textwrap
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any

# A command's own flags, which are in none of these, come after the first section.
_SECTIONS = {
    "Most often needed": "checkpoint_path host http_port port api_key max_cache_length batch_size "
    "quantize_weights quantize_kv_cache",
    "The model": "revision tokenizer_path chat_template default_chat_template_kwargs served_model_name "
    "dtype quantize_type model size random_weights",
    "Sampling": "temperature top_k top_p generation_config default_seed",
    "Memory and speed": "cache_tokens context_length max_batch_tokens enable_prefix_caching "
    "kv_offloading_size speculative_tokens draft_checkpoint_path",
    "Adapters, images and new weights": "lora lora_dir max_loras max_lora_rank max_images "
    "allowed_media_domains weights_dir",
    "Access": "api_keys_file allow_anonymous allowed_hosts cors_origins tls_cert tls_key",
    "Under load": "max_queue max_connections client_timeout drain_seconds",
    "Devices and hosts": "tensor_parallel data_parallel coordinator_address num_processes process_id "
    "orchestrator prefill_devices generate_devices",
    "Configuration and diagnosis": "config log_level log_format portable_kernels compile_cache_dir "
    "profile_dir",
}


def _describe_flag(field: Field[Any]) -> str:
    default = "" if field.default is None or field.default is False else f"={field.default}"
    among = field.metadata["among"]
    text = field.metadata["help"] + (f" One of: {', '.join(among)}." if among else "")
    return f"  --{field.name}{default}\n{textwrap.indent(textwrap.fill(text, 90), ' ' * 6)}"


def describe(groups: Sequence[type]) -> str:
    """Only a command that runs an engine has enough flags to need sections."""
    flags = {field.name: _describe_flag(field) for group in groups for field in fields(group)}
    if "batch_size" not in flags:
        return "\n".join(flags.values())
    first, *others = [
        (title, [flags.pop(name) for name in names.split() if name in flags])
        for title, names in _SECTIONS.items()
    ]
    sections = [first, ("This command's own", list(flags.values())), *others]
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections if lines)
