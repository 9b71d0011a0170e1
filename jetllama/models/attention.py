"""The blocks that look back at a sequence's earlier tokens: attention, and its recurrent stand-in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.cache_groups import CacheSpec, ChunkCache, FullCache, StateCache, WindowCache
from jetllama.kernels.activations import SWIGLU, materialize
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.delta_rule import DeltaRule
from jetllama.models.layers import Linear, RMSNorm, scaled


class HeadShape(NamedTuple):
    kv_heads: int  # On all devices together.
    head_dim: int


class Temperature(NamedTuple):
    """Sharpens attention far into a sequence, by scaling the queries."""

    scale: float
    period: int
    offset: int = 0

    def factors(self, positions: jax.Array) -> jax.Array:
        return 1 + self.scale * jnp.log1p((positions + self.offset) // self.period)


class Attention(struct.PyTreeNode):
    qkv: Linear
    output: Linear
    qk_norms: tuple[RMSNorm, RMSNorm | None] | None = None  # The queries' norm, and the keys'.
    value_norm: RMSNorm | None = None
    # See `Backend.attend` for the sinks, the window, the chunk and the cap.
    sinks: jax.Array | None = None
    query_scale: float = struct.field(pytree_node=False, default=1.0)  # On top of 1 / sqrt(D).
    temperature: Temperature | None = struct.field(pytree_node=False, default=None)
    window: int | None = struct.field(pytree_node=False, default=None)
    chunk: int | None = struct.field(pytree_node=False, default=None)
    causal: bool = struct.field(pytree_node=False, default=True)
    softcap: float | None = struct.field(pytree_node=False, default=None)
    # Whether `qkv` ends with a gate for each query channel, whose sigmoid scales the result.
    is_gated: bool = struct.field(pytree_node=False, default=False)
    shape: HeadShape | None = struct.field(pytree_node=False, default=None)  # If not the model's.
    # An earlier layer, whose keys and values it attends to. `qkv` then gives only the queries.
    shares: int | None = struct.field(pytree_node=False, default=None)

    @property
    def cache_spec(self) -> CacheSpec:
        if not self.causal:  # An encoder's pages serve each of its layers in turn, within one step.
            return FullCache()
        if self.chunk is not None:
            return ChunkCache(self.chunk)
        return FullCache() if self.window is None else WindowCache(self.window)

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        kv_heads = pages.values.shape[1]
        qkv = self.qkv(ops, x).reshape(len(x), -1, rotation.shape[-1])
        gates = None
        if self.is_gated:
            qkv, gates = jnp.split(qkv, [qkv.shape[1] // 2 + kv_heads], axis=1)
        if self.shares is not None:
            qkv = jnp.pad(qkv, [(0, 0), (0, 2 * kv_heads), (0, 0)])
        if self.qk_norms or self.query_scale != 1 or self.temperature:
            qkv = self._adjust_heads(ops, qkv, kv_heads, batch)
        heads, pages = ops.attend(
            qkv,
            rotation,
            pages,
            batch,
            window=self.window,
            softcap=self.softcap,
            chunk=self.chunk,
            sinks=self.sinks,
            writes=self.shares is None,
            ahead=batch.ahead if self.causal else self._later_tokens(batch),
        )
        if gates is not None:
            heads = materialize(heads * jax.nn.sigmoid(gates.astype(jnp.float32)), heads)
        return self.output(ops, heads.reshape(len(x), -1)), pages

    def _later_tokens(self, batch: Batch) -> jax.Array:
        """How many tokens follow each in its span, as far as the window reaches."""
        later = batch.starts[batch.sequence_ids + 1] - 1 - jnp.arange(batch.size)
        return jnp.clip(later, 0, self.window - 1 if self.window else None)

    def _adjust_heads(self, ops: Backend, qkv: jax.Array, kv_heads: int, batch: Batch) -> jax.Array:
        def normed(norm: RMSNorm | None, heads: jax.Array) -> jax.Array:
            if norm is None:
                return heads
            rows = len(heads) if norm.is_split else len(heads) * heads.shape[1]
            return norm(ops, heads.reshape(rows, -1)).reshape(heads.shape)

        query_norm, key_norm = self.qk_norms or (None, None)
        queries = scaled(normed(query_norm, qkv[:, : -2 * kv_heads]), self.query_scale)
        if self.temperature:
            factors = self.temperature.factors(batch.positions)
            queries = (queries * factors[:, None, None]).astype(qkv.dtype)
        keys = normed(key_norm, qkv[:, -2 * kv_heads : -kv_heads])
        return jnp.concatenate([queries, keys, normed(self.value_norm, qkv[:, -kv_heads:])], 1)


class GatedDeltaNet(struct.PyTreeNode):
    """Linear attention by the gated delta rule. It keeps a state of one size, and no tokens."""

    qkv_and_gate: Linear  # The gate's SiLU scales each channel of the result.
    rule_gates: Linear
    rule: DeltaRule
    norm: RMSNorm  # Over each head of the result.
    output: Linear
    key_heads: int = struct.field(pytree_node=False)  # On all devices together.

    @property
    def cache_spec(self) -> CacheSpec:
        return StateCache()

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        qkv, gate = jnp.split(self.qkv_and_gate(ops, x), [len(self.rule.convolution)], axis=1)
        rule_gates = self.rule_gates(ops, x, precise=True)
        heads, pages = ops.delta_rule(qkv, rule_gates, self.rule, pages, batch)
        normed = self.norm(ops, heads.reshape(-1, self.rule.shape.value_dim)).reshape(gate.shape)
        return self.output(ops, jnp.concatenate([gate, normed], axis=1), after=SWIGLU), pages


Mixer = Attention | GatedDeltaNet
