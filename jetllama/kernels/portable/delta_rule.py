"""The gated delta rule in plain XLA, a tile of one sequence's tokens at a time.

Axes: Q tokens in a tile, K key heads, G value heads for each, C channels of a key head, I key_dim
and J value_dim. All of it is in float32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.delta_rule import UNIT_LENGTH_EPSILON, DeltaRule, DeltaShape
from jetllama.kernels.portable.work import WorkList
from jetllama.util.arrays import ceil_div, pad_to

_TILE = 64
_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def _by_key_head(x: jax.Array, shape: DeltaShape) -> jax.Array:
    """[n, all queries, keys and values] -> [n, K, C]"""
    heads = x.shape[1] // shape.head_channels
    parts = jnp.split(x, [heads * shape.key_dim, 2 * heads * shape.key_dim], axis=1)
    return jnp.concatenate([part.reshape(len(x), heads, -1) for part in parts], axis=2)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_LENGTH_EPSILON)


def _inverse_of_one_plus(lower: jax.Array) -> jax.Array:
    """Inverts 1 + `lower`, which is zero on and above its diagonal, by ever larger diagonal blocks.

    A power series takes as few matmuls, but its terms grow huge when a token repeats.
    """
    size = lower.shape[-1]
    differing_bits = np.arange(size)[:, None] ^ np.arange(size)
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        corners = jnp.where(differing_bits >> level == 1, lower, 0)
        inverse -= _einsum("...ab,...bc,...cd->...ad", inverse, corners, inverse)
    return inverse


def _remember(
    memory: jax.Array, qkv: list[jax.Array], strength: jax.Array, log_decay: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the results [Q, K, G, J], and the new memory [K, G, I, J]. The gates are [K, G, Q].

    What a token adds to the memory depends on what earlier ones add, so that is a triangular system.
    """
    q, k, v = qkv
    so_far = jnp.cumsum(log_decay, axis=-1)
    is_causal = np.tri(len(q), dtype=bool)
    between = jnp.exp(jnp.where(is_causal, so_far[..., None] - so_far[..., None, :], -jnp.inf))

    def recall(by: jax.Array) -> jax.Array:
        return jnp.exp(so_far)[..., None] * _einsum("qki,kgij->kgqj", by, memory)

    def overlap(by: jax.Array) -> jax.Array:
        return between * _einsum("qki,pki->kqp", by, k)[:, None]

    inverse = _inverse_of_one_plus(strength[..., None] * overlap(k))
    errors = strength[..., None] * (jnp.moveaxis(v, 0, 2) - recall(k))
    added = _einsum("kgqp,kgpj->kgqj", inverse, errors)
    results = recall(q) + _einsum("kgqp,kgpj->kgqj", overlap(q), added)
    kept = jnp.exp(so_far[..., -1])[..., None, None] * memory
    fresh = _einsum("qki,kgqj->kgij", k, between[..., -1, :, None] * added)
    return jnp.moveaxis(results, 2, 0), kept + fresh


def _advance(
    rule: DeltaRule, state: jax.Array, x: jax.Array, gates: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes one state through the first `count` tokens of a tile. Returns their results, and it."""
    shape, size, heads = rule.shape, len(x), len(state)
    live = (jnp.arange(size) < count)[:, None]
    memory = state[:, : shape.memory_rows].reshape(heads, shape.group, shape.key_dim, -1)
    spare = state[:, shape.memory_rows :].reshape(heads, -1)
    history = spare[:, : (shape.taps - 1) * shape.head_channels].reshape(heads, shape.taps - 1, -1)

    inputs = jnp.concatenate([history.swapaxes(0, 1), _by_key_head(jnp.where(live, x, 0), shape)])
    taps = _by_key_head(rule.convolution.T, shape)
    mixed = jax.nn.silu(sum(tap * inputs[n : n + size] for n, tap in enumerate(taps)))
    q, k, v = jnp.split(mixed, [shape.key_dim, 2 * shape.key_dim], axis=2)
    q = _unit_length(q) * shape.key_dim**-0.5
    qkv = [q, _unit_length(k), v.reshape(size, heads, shape.group, -1)]

    b, a = jnp.split(gates, 2, axis=1)
    log_decay = -jnp.exp(rule.log_rates) * jax.nn.softplus(a + rule.step_biases)
    by_head = [
        jnp.where(live, gate, 0).T.reshape(heads, shape.group, size)
        for gate in (jax.nn.sigmoid(b), log_decay)
    ]
    results, memory = _remember(memory, qkv, *by_head)

    history = lax.dynamic_slice_in_dim(inputs, count, shape.taps - 1).swapaxes(0, 1)
    rows = [memory, pad_to(history.reshape(heads, -1), *spare.shape)]
    state = jnp.concatenate([each.reshape(heads, -1, shape.value_dim) for each in rows], axis=1)
    return results.reshape(size, -1), state


def delta_rule(
    x: jax.Array, gates: jax.Array, rule: DeltaRule, states: Pages, batch: Batch
) -> tuple[jax.Array, Pages]:
    """The sequences that add one token go together, and then the others in turn."""
    size, dtype = len(x), x.dtype
    x, gates = x.astype(jnp.float32), gates.astype(jnp.float32)
    counts, sequences = jnp.diff(batch.starts), jnp.arange(batch.sequences)
    cached = batch.lengths - counts
    sources = batch.table[sequences, jnp.maximum(cached - 1, 0) // batch.page_size]
    targets = batch.table[sequences, jnp.maximum(batch.lengths - 1, 0) // batch.page_size]

    firsts = batch.starts[:-1, None]
    before = jnp.where(cached[:, None, None, None] > 0, states.values[sources], 0)
    decode = jax.vmap(partial(_advance, rule, count=jnp.int32(1)))
    decoded, after = decode(before, x[firsts], gates[firsts])
    written = jnp.where(counts == 1, targets, len(states.values))
    values = states.values.at[written].set(after, mode="drop")
    out = jnp.where(batch.live[:, None], decoded[batch.sequence_ids, 0], 0)

    tile = min(size, _TILE)
    work = WorkList(jnp.where(counts > 1, ceil_div(counts, tile), 0))

    def advance_item(
        item: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        out, values = carry
        sequence, index = work.locate(item)
        count = jnp.minimum(counts[sequence] - index * tile, tile)
        rows = batch.starts[sequence] + index * tile + jnp.arange(tile)
        state = values[jnp.where(index == 0, sources[sequence], targets[sequence])]
        state = jnp.where(cached[sequence] + index > 0, state, 0)
        # Without the barrier XLA fuses the read into the write, and copies the whole array.
        state, values = lax.optimization_barrier((state, values))
        results, state = _advance(rule, state, x[rows], gates[rows], count)
        out = out.at[jnp.where(jnp.arange(tile) < count, rows, size)].set(results, mode="drop")
        values = lax.dynamic_update_index_in_dim(values, state, targets[sequence], 0)
        # Left to choose, XLA's GPU compiler transposes the whole array before the loop and after.
        return out, with_layout_constraint(values, Layout(tuple(range(values.ndim))))

    if size > 1:
        out, values = lax.fori_loop(0, work.total, advance_item, (out, values))
    return out.astype(dtype), Pages(values, None)
