"""What each of vLLM's options does here. The manual's table is made from this one.

The names are those of vLLM 0.36, and a few older ones that its TPU recipes still use.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from jetllama.api.vllm import values
from jetllama.api.vllm.values import Default, Options
from jetllama.quantization.schemes import FP8_E4M3, INT8_PER_CHANNEL


class Arity(Enum):
    NONE = auto()  # A switch. `SWITCHES` has its other spellings.
    OPTIONAL = auto()  # With no value, it is true.
    ONE = auto()
    SEVERAL = auto()


class Row(NamedTuple):
    names: Mapping[str, Arity]
    effect: str  # For the manual.
    translate: Callable[[Any], Options]  # It gives nothing for a value that has no effect.


class Switch(NamedTuple):
    name: str
    sets: bool


def _names(with_value: str = "", switches: str = "", lists: str = "") -> dict[str, Arity]:
    kinds = ((with_value, Arity.ONE), (switches, Arity.NONE), (lists, Arity.SEVERAL))
    return {name: arity for names, arity in kinds for name in names.split()}


def _same_as(theirs: str, ours: str, read: Callable[[Any], Any] = str) -> Row:
    return Row(_names(theirs), f"Sets `--{ours}`.", lambda value: {ours: read(value)})


def _switch(name: str, effect: str, when_on: Options) -> Row:
    return Row(_names(switches=name), effect, lambda value: when_on if values.is_on(value) else {})


def _one_of(name: str, effect: str, choices: Mapping[str, Options]) -> Row:
    """Each key of `choices` is some values that mean the same. Any other value is refused."""
    meanings = {choice: ours for key, ours in choices.items() for choice in key.split()}

    def translate(value: Any) -> Options:
        choice = str(value).lower().removeprefix("torch.")
        if choice not in meanings:
            raise ValueError(
                f"is {value!r:.40}, which is not supported; use one of {', '.join(meanings)}"
            )
        return meanings[choice]

    return Row(_names(name), effect, translate)


def _no_effect(why: str, with_value: str = "", switches: str = "", lists: str = "") -> Row:
    return Row(_names(with_value, switches, lists), f"No effect: {why}.", lambda _: {})


def _refused(
    why: str, with_value: str = "", switches: str = "", lists: str = "", unless: str = ""
) -> Row:
    """`unless` is vLLM's default. Like a switch that is off, it asks for nothing."""

    def translate(value: Any) -> Options:
        if str(value).lower() in ("", "false", "{}", "[]", unless):
            return {}
        raise ValueError(f"is not supported: {why}")

    proviso = f" unless it is {unless}" if unless else ""
    return Row(_names(with_value, switches, lists), f"Refused{proviso}: {why}.", translate)


# These have our own names and meanings. Those in `LISTS` take several values after one flag.
LISTS = ("api_key", "served_model_name", "allowed_media_domains")
SHARED = (
    *LISTS,
    *("model", "revision", "host", "port", "config", "log_level", "chat_template"),
    *("enable_prefix_caching", "kv_offloading_size", "max_loras", "max_lora_rank"),
)
# These have our own names too, and a row each, since vLLM takes more forms of their values.
OURS_TOO = {"dtype", "hf_token", "default_chat_template_kwargs"}
SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size",
    "dpn": "data_parallel_rank",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "n": "nnodes",
    "r": "node_rank",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "asc": "api_server_count",
    "O": "optimization_level",
}
GENERATION_CONFIGS: dict[str, Options] = {
    "auto": {"generation_config": None},
    "vllm": {"generation_config": False},
}

ROWS = (
    Row(
        _names("max_model_len"), "Sets `--max_cache_length`. `auto` is the default.", values.length
    ),
    _same_as("max_num_seqs", "batch_size", values.count),
    _same_as("max_num_batched_tokens", "max_batch_tokens", values.count),
    Row(
        _names("max_num_queued_reqs"),
        "Sets `--max_queue`, which is for each key, and does not count the batch that is running.",
        lambda value: {"max_queue": values.count(value)},
    ),
    _same_as("tensor_parallel_size", "tensor_parallel", values.count),
    _same_as("data_parallel_size", "data_parallel", values.count),
    _same_as("tokenizer", "tokenizer_path"),
    _same_as("seed", "default_seed", values.count),
    _same_as("ssl_certfile", "tls_cert"),
    _same_as("ssl_keyfile", "tls_key"),
    _same_as("shutdown_timeout", "drain_seconds", values.number),
    Row(_names("allowed_origins"), "Sets `--cors_origins`.", values.origins),
    Row(_names("download_dir"), "Sets `HF_HUB_CACHE`.", lambda path: {"HF_HUB_CACHE": str(path)}),
    Row({"hf_token": Arity.OPTIONAL}, "Sets `HF_TOKEN`, if it has a value.", values.hub_token),
    Row(
        _names("gpu_memory_utilization device_memory_utilization"),
        "Sets `XLA_PYTHON_CLIENT_MEM_FRACTION`, which is for GPUs. `--cache_tokens` sizes the cache.",
        values.memory_share,
    ),
    _one_of(
        "dtype",
        "Is ours, and also takes `half` and `float`.",
        {
            "auto": {"dtype": "auto"},
            "bfloat16": {"dtype": "bfloat16"},
            "float16 half": {"dtype": "float16"},
            "float32 float": {"dtype": "float32"},
        },
    ),
    Row(
        _names("default_chat_template_kwargs"),
        "Is ours, and may also be given by its keys.",
        lambda value: {"default_chat_template_kwargs": value},
    ),
    _one_of(
        "generation_config",
        "`auto` is the default, and `vllm` sets `--nogeneration_config`. A folder is refused.",
        GENERATION_CONFIGS,
    ),
    _one_of(
        "kv_cache_dtype",
        "`fp8` and its kinds set `--quantize_kv_cache`, which is as small, and is int8.",
        {
            "auto": {"quantize_kv_cache": False},
            "fp8 fp8_e4m3 fp8_e5m2": {"quantize_kv_cache": True},
        },
    ),
    _one_of(
        "quantization",
        "`fp8` and `tpu_int8` set `--quantize_type`. A checkpoint's own method needs no flag.",
        {
            "fp8": {"quantize_type": FP8_E4M3.name},
            "tpu_int8": {"quantize_type": INT8_PER_CHANNEL.name},
            "none awq awq_marlin gptq gptq_marlin compressed-tensors gguf mxfp4": {},
        },
    ),
    _one_of(
        "load_format",
        "`dummy` sets `--random_weights`. The ways to read ordinary files have no effect.",
        {
            "dummy": {"random_weights": True},
            "auto hf safetensors pt gguf fastsafetensors instanttensor runai_streamer": {},
        },
    ),
    _switch(
        "enable_lora", "Sets `--max_loras` to 1, unless that is given.", {"max_loras": Default(1)}
    ),
    Row(_names(lists="lora_modules"), "Sets `--lora`.", values.lora_modules),
    Row(
        _names("speculative_config"),
        "Sets `--speculative_tokens` for `ngram`, and `--draft_checkpoint_path` too for `draft_model`. "
        "Other methods are refused.",
        values.speculation,
    ),
    Row(_names("limit_mm_per_prompt"), "Sets `--max_images`.", values.image_limit),
    _switch("language_model_only", "Sets `--max_images` to 0.", {"max_images": 0}),
    Row(
        _names("override_generation_config"),
        "Sets `--temperature`, `--top_k` and `--top_p`. Other keys are refused.",
        values.sampling_defaults,
    ),
    _no_effect(
        "[the formats](tools.md) are found from the chat template",
        "tool_call_parser reasoning_parser chat_template_content_format",
        "enable_auto_tool_choice enable_reasoning",
    ),
    _no_effect(
        "the checkpoint says what the model is, and none of its code is run",
        "runner task config_format tokenizer_mode model_impl code_revision",
        "trust_remote_code",
    ),
    _no_effect(
        "`--cache_tokens` sizes the cache, and weights stay on the device",
        "block_size num_gpu_blocks_override kv_cache_memory_bytes swap_space cpu_offload_gb "
        "kv_offloading_backend prefix_caching_hash_algo mm_processor_cache_gb max_cpu_loras",
    ),
    _no_effect(
        "the scheduler is our own",
        "scheduling_policy long_prefill_token_threshold stream_interval num_scheduler_steps "
        "api_server_count distributed_executor_backend performance_mode",
        "enable_chunked_prefill async_scheduling disable_chunked_mm_input disable_hybrid_kv_cache_manager "
        "enable_expert_parallel enable_sleep_mode",
    ),
    _no_effect(
        "the kernels and the compiler are our own",
        "compilation_config optimization_level attention_backend attention_config kernel_config moe_backend "
        "linear_backend all2all_backend max_cudagraph_capture_size max_seq_len_to_capture "
        "guided_decoding_backend structured_outputs_config mm_encoder_tp_mode lora_dtype "
        "safetensors_load_strategy model_loader_extra_config",
        "enforce_eager disable_custom_all_reduce fully_sharded_loras skip_mm_profiling numa_bind",
        "cudagraph_capture_sizes",
    ),
    _no_effect(
        "[the log](monitoring.md#logs) has a line for each request, and never a prompt",
        "uvicorn_log_level max_log_len disable_access_log_for_endpoints",
        "disable_log_requests enable_log_requests enable_log_outputs disable_log_stats "
        "disable_uvicorn_access_log use_tqdm_on_load",
    ),
    _no_effect(
        "replies already have these details, and up to 20 logprobs",
        "max_logprobs",
        "enable_prompt_tokens_details enable_request_id_headers enable_tokenizer_info_endpoint "
        "enable_offline_docs",
    ),
    _refused(
        "use `--tensor_parallel`", "pipeline_parallel_size decode_context_parallel_size", unless="1"
    ),
    _refused("set `logprobs_mode` in each request", "logprobs_mode", unless="raw_logprobs"),
    _refused("the checkpoint says what a model does", "convert", unless="auto"),
    _refused("replies have OpenAI's role", "response_role", unless="assistant"),
    _refused(
        "change the checkpoint's own files",
        "hf_overrides hf_config_path rope_scaling rope_theta pooler_config mm_processor_kwargs "
        "media_io_kwargs quantization_config additional_config reasoning_config tokenizer_revision",
        "disable_sliding_window",
    ),
    _refused("see `--coordinator_address` for several hosts", "nnodes", unless="1"),
    _refused(
        "see `--coordinator_address` for several hosts",
        "node_rank master_addr master_port data_parallel_address data_parallel_rank "
        "data_parallel_size_local data_parallel_rpc_port kv_transfer_config kv_events_config",
        "headless",
    ),
    _refused(
        "no code is loaded into the server",
        "middleware tool_parser_plugin reasoning_parser_plugin io_processor_plugin worker_cls "
        "worker_extension_cls scheduler_cls tool_server",
        lists="logits_processors",
    ),
    _refused(
        "do this in a proxy",
        "uds root_path ssl_ca_certs ssl_cert_reqs ssl_ciphers allowed_methods allowed_headers",
        "allow_credentials enable_ssl_refresh disable_fastapi_docs",
    ),
    _refused("gRPC here is JetStream's protocol, and not vLLM's", "grpc_port", "grpc"),
    _refused("see `--weights_dir`", "weight_transfer_config"),
    _refused(
        "jetllama lacks this feature",
        "allowed_local_media_path otlp_traces_endpoint watermark_config default_mm_loras "
        "reasoning_effort_map",
        "enable_prompt_embeds enable_mm_embeds skip_tokenizer_init tokens_only return_tokens_as_token_ids "
        "enable_force_include_usage trust_request_chat_template",
        "lora_target_modules kv_cache_dtype_skip_layers",
    ),
)
BY_NAME = {name: row for row in ROWS for name in row.names}


def _spellings(switches: list[str]) -> dict[str, Switch]:
    """`no_NAME` turns any switch off. `disable_x` does so for `enable_x`, and the other way round."""
    spellings = {}
    for name in switches:
        verb, _, subject = name.partition("_")
        if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
            spellings[f"{opposite}_{subject}"] = Switch(name, sets=False)
        spellings[f"no_{name}"] = Switch(name, sets=False)
    return spellings | {name: Switch(name, sets=True) for name in switches}


SWITCHES = _spellings(
    [name for name, row in BY_NAME.items() if row.names[name] == Arity.NONE]
    + ["enable_prefix_caching"]
)


def as_markdown() -> str:
    def listed(names: Any) -> str:
        return ", ".join(f"`--{name.replace('_', '-')}`" for name in names)

    rows = [(SHARED, "Is ours."), *((row.names, row.effect) for row in ROWS)]
    lines = [f"| {listed(names)} | {effect} |" for names, effect in rows]
    return "\n".join(["| vLLM's flag | Here |", "|---|---|", *lines])
