"""The expected results for `jetllama check`, in float32 NumPy on the host.

Nothing here runs through JAX or shares arithmetic with a backend, so a fault in the device, its
compiler or the portable kernels cannot be on both sides of a comparison.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jetllama.models.config import ModelConfig
from jetllama.quantization.array import Matrix, QuantizedArray

Floats: TypeAlias = NDArray[np.float32]
Integers: TypeAlias = NDArray[np.int64]
_THETA = 10_000.0


def dequantize(weight: Matrix) -> Floats:
    """The values that a plain or quantized tensor stands for."""
    if not isinstance(weight, QuantizedArray):
        return np.asarray(weight, np.float32)
    rows, columns = weight.shape
    levels = np.asarray(weight.values)
    if weight.scheme.bits == 4:
        levels = np.stack([levels % 16, levels // 16], axis=-1)
    if weight.scheme.bits == 4 and not weight.scheme.is_integer:
        levels = levels.view(weight.scheme.element)
    groups = levels.astype(np.float32).reshape(rows, weight.scales.shape[1], -1)
    groups *= np.asarray(weight.scales, np.float32)[..., None]
    if weight.offsets is not None:
        groups += np.asarray(weight.offsets, np.float32)[..., None]
    return groups.reshape(rows, -1)[:, :columns]


def rotation(positions: Integers, head_dim: int, theta: float = _THETA) -> Floats:
    """RoPE's cosines and then its sines: [T, D]."""
    angles = np.outer(positions, theta ** (-2 * np.arange(head_dim // 2) / head_dim))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _rotate(x: Floats, positions: Integers, theta: float) -> Floats:
    """Applies RoPE to x [T, heads, D], pairing channel i with channel i + D / 2."""
    cos, sin = np.split(rotation(positions, x.shape[-1], theta)[:, None], 2, axis=-1)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def _round_to_int8(vectors: Floats) -> Floats:
    """Rounds each vector as an int8 page does: 127 steps from zero to its largest magnitude."""
    step = np.abs(vectors).max(-1, keepdims=True) / 127
    return np.asarray(np.rint(vectors / step) * step, np.float32)


def log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def attention(
    queries: Floats,  # [new tokens, H, D]
    keys: Floats,  # [all tokens, K, D]
    values: Floats,  # [all tokens, K, D]
    *,
    bfloat16_keys: bool = False,  # Whether keys are rounded after RoPE, before any int8.
    int8: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    theta: float = _THETA,
) -> Floats:
    """RoPE and causal attention for the last tokens of one sequence: [new tokens, H, D]."""
    length, kv_heads, head_dim = keys.shape
    key_positions = np.arange(length)
    query_positions = key_positions[length - len(queries) :]
    queries = _rotate(queries, query_positions, theta)
    keys = _rotate(keys, key_positions, theta)
    if bfloat16_keys:
        keys = keys.astype("bfloat16").astype(np.float32)
    if int8:
        keys = _round_to_int8(keys)
        values = _round_to_int8(values)
    age = query_positions[:, None] - key_positions
    visible = (age >= 0) & (age < (window or length))
    group = queries.shape[1] // kv_heads
    out = np.empty_like(queries)
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group].T / head_dim**0.5
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        weights = np.exp(log_softmax(np.where(visible, scores, -np.inf)))
        out[:, head] = weights @ values[:, head // group]
    return out


def llama_logits(
    config: ModelConfig, tensors: Mapping[str, Floats], tokens: Sequence[int], int8_cache: bool
) -> Floats:
    """The logits after each of `tokens`, [T, V], for a Llama whose RoPE is not scaled."""

    def norm(x: Floats, name: str) -> Floats:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return np.asarray(x / np.sqrt(mean_square + config.norm_epsilon) * tensors[name])

    def linear(x: Floats, name: str) -> Floats:
        return x @ tensors[name].T

    hidden = tensors["embedding"][list(tokens)]
    for layer in range(config.layers):
        x = norm(hidden, f"{layer}.attention_norm")
        queries, keys, values = (
            linear(x, f"{layer}.{kind}").reshape(len(x), -1, config.head_dim)
            for kind in ("query", "key", "value")
        )
        heads = attention(queries, keys, values, int8=int8_cache, theta=config.rope.theta)
        hidden = hidden + linear(heads.reshape(len(x), -1), f"{layer}.output")
        x = norm(hidden, f"{layer}.mlp_norm")
        gate = linear(x, f"{layer}.gate")
        gated = gate / (1 + np.exp(-gate)) * linear(x, f"{layer}.up")
        hidden = hidden + linear(gated, f"{layer}.down")
    return linear(norm(hidden, "final_norm"), "embedding" if config.tied else "head")
