"""From Tunix's models to Hugging Face's configs, names and layouts."""

import re
from typing import Any

import jax

from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.engine.devices import apart_from_callers_settings
from jetllama.engine.new_weights import without_explicit_axes
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig

_MODEL_TYPES = {"Llama3": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3"}  # By Tunix's class.
_RENAMES = (  # Each applies in turn.
    (r"^embedder\.input_embedding", "model.embed_tokens.w"),
    (r"^final_norm", "model.norm"),
    (r"^layers", "model.layers"),
    (r"\.attn\.", ".self_attn."),
    (r"\.([qkv])_bias$", r".\1_proj.bias"),
    (r"\.(w|kernel)_lora_a$", ".lora_A.w"),
    (r"\.(w|kernel)_lora_b$", ".lora_B.w"),
    (r"\.(w|kernel)$", ".weight"),
)
# Tunix's Llama and Qwen3 never read their config's `rope_theta`, and always use this.
_FIXED_ROPE_THETA = 1e6
_LONGEST = 1 << 20  # Tunix's models state no limit.


def model_config(actor: Any) -> ModelConfig:
    """It follows the trainer, whose RoPE is never scaled, and not the checkpoint that it began with."""
    config = actor.config
    model_type = _MODEL_TYPES.get(type(actor).__name__)
    if model_type is None or getattr(config, "num_experts", None):
        raise ConfigError(
            f"this {type(actor).__name__} cannot be rolled out; Tunix's {', '.join(_MODEL_TYPES)} can, "
            "without experts"
        )
    return parse_config(
        {
            "model_type": model_type,
            "num_hidden_layers": config.num_layers,
            "vocab_size": config.vocab_size,
            "hidden_size": config.embed_dim,
            "intermediate_size": config.hidden_dim,
            "num_attention_heads": config.num_heads,
            "num_key_value_heads": config.num_kv_heads,
            "head_dim": config.head_dim,
            "rope_theta": config.rope_theta if model_type == "qwen2" else _FIXED_ROPE_THETA,
            "rms_norm_eps": config.norm_eps,
            "tie_word_embeddings": not hasattr(actor, "lm_head"),
            "max_position_embeddings": _LONGEST,
        }
    )


def _label(path: tuple[Any, ...]) -> str:
    label = ".".join(map(str, path))
    for pattern, replacement in _RENAMES:
        label = re.sub(pattern, replacement, label)
    return label


def _laid_out(label: str, array: jax.Array) -> jax.Array:
    """Tunix's matrices are [in, out], with an axis for the heads. Hugging Face's are [out, in]."""
    if array.ndim == 1 or "embed_tokens" in label:
        return array
    heads_are_inputs = "o_proj" in label
    shape = (-1, array.shape[-1]) if heads_are_inputs else (array.shape[0], -1)
    return array.reshape(shape).T


@apart_from_callers_settings()
def named_arrays(state: Any) -> dict[str, jax.Array]:
    """The arrays of an `nnx.State`."""
    arrays = {_label(path): variable[...] for path, variable in state.flat_state()}
    return {
        label: _laid_out(label, without_explicit_axes(array)) for label, array in arrays.items()
    }
