"""Llama 2 and Llama 3, as one device sees them: its own heads, MLP columns and vocabulary rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages, Pool
from jetllama.models.config import ModelConfig
from jetllama.models.sharding import MESH_AXIS, sum_over_devices


class RMSNorm(struct.PyTreeNode):
    gain: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        return ops.rms_norm(x, self.gain, self.epsilon)


class Attention(struct.PyTreeNode):
    qkv: Any
    output: Any

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        qkv = ops.matmul(x, self.qkv).reshape(len(x), -1, rotation.shape[-1])
        heads, pages = ops.attend(qkv, rotation, pages, batch)
        return sum_over_devices(ops.matmul(heads.reshape(len(x), -1), self.output)), pages


class FeedForward(struct.PyTreeNode):
    gate_and_up: Any
    down: Any

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        return sum_over_devices(ops.matmul(ops.swiglu(ops.matmul(x, self.gate_and_up)), self.down))


class Layer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: FeedForward

    @partial(jax.jit, static_argnames="ops")  # Traced once for all layers.
    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += attended
        return x + self.mlp(ops, self.mlp_norm(ops, x)), pages


class Head(struct.PyTreeNode):
    norm: RMSNorm
    weight: Any

    def __call__(self, ops: Backend, hidden: jax.Array) -> jax.Array:  # [S, E] -> [S, V]
        return ops.matmul(self.norm(ops, hidden), self.weight, precise=True)


class Llama(struct.PyTreeNode):
    embedding: Any
    layers: tuple[Layer, ...]
    head: Head
    config: ModelConfig = struct.field(pytree_node=False)
    local_vocab: int = struct.field(pytree_node=False)

    @classmethod
    def build(
        cls,
        config: ModelConfig,
        local_vocab: int,
        vector: Callable[[str], jax.Array],
        matrix: Callable[..., Any],
    ) -> "Llama":
        """`matrix(*names)` gives the named tensors, stacked by rows."""

        def norm(name: str) -> RMSNorm:
            return RMSNorm(vector(name), config.norm_epsilon)

        embedding = matrix("embedding")
        head = Head(norm("final_norm"), embedding if config.tied else matrix("head"))
        layers = tuple(
            Layer(
                norm(f"{i}.attention_norm"),
                Attention(matrix(f"{i}.query", f"{i}.key", f"{i}.value"), matrix(f"{i}.output")),
                norm(f"{i}.mlp_norm"),
                FeedForward(matrix(f"{i}.gate", f"{i}.up"), matrix(f"{i}.down")),
            )
            for i in range(config.layers)
        )
        return cls(embedding, layers, head, config, local_vocab)

    def __call__(
        self, ops: Backend, tokens: jax.Array, pool: Pool, batch: Batch
    ) -> tuple[jax.Array, Pool]:
        """Hidden states [T, E]. Padding rows are zero throughout, which kernels may exploit."""
        rows = tokens - jax.lax.axis_index(MESH_AXIS) * self.local_vocab
        mine = batch.live & (rows >= 0) & (rows < self.local_vocab)
        x = ops.lookup(self.embedding, jnp.where(mine, rows, 0))
        x = sum_over_devices(jnp.where(mine[:, None], x, 0))
        rotation = self.config.rope.rotation(batch.positions, self.config.head_dim)
        written = []
        for layer, pages in zip(self.layers, pool):
            x, pages = layer(ops, x, rotation, pages, batch)
            written.append(pages)
        return x, tuple(written)
