"""SigLIP's vision transformer, which turns a tile of an image into a language model's embeddings.

Every device has it whole, and it is never quantized.
"""

from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.models.layers import LayerNorm, Linear, UngatedFeedForward
from jetllama.vision import Vision


class Connector(Protocol):
    """Turns each token's patches [tokens, patches, width] into its embedding."""

    def __call__(self, ops: Backend, patches: jax.Array) -> jax.Array: ...


class TowerLayer(struct.PyTreeNode):
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    mlp: UngatedFeedForward
    heads: int = struct.field(pytree_node=False)

    @partial(jax.jit, static_argnames="ops")  # So that one layer is traced for them all.
    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        qkv = self.qkv(ops, self.attention_norm(ops, x)).reshape(len(x), 3 * self.heads, -1)
        x += self.output(ops, ops.attend_uncached(qkv).reshape(x.shape))
        return x + self.mlp(ops, self.mlp_norm(ops, x), jnp.ones(len(x), bool))


def _squares(grid: jax.Array, size: int) -> jax.Array:
    """Cuts a grid [n, n, C] into squares [count, size * size, C], row by row. Any rim is left out."""
    count = len(grid) // size
    blocks = grid[: count * size, : count * size].reshape(count, size, count, size, -1)
    return blocks.swapaxes(1, 2).reshape(count * count, size * size, -1)


class VisionTower(struct.PyTreeNode):
    patch_embedding: Linear
    positions: jax.Array
    layers: tuple[TowerLayer, ...]
    norm: LayerNorm
    connector: Connector
    vision: Vision = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, pixels: jax.Array) -> jax.Array:
        """Returns [tile_tokens, E] for a tile's bytes."""
        shape, preprocessing = self.vision.tower, self.vision.preprocessing
        colors = pixels * jnp.array(preprocessing.scale) + jnp.array(preprocessing.offset)
        patches = _squares(colors.astype(ops.activation_dtype), shape.patch_size).swapaxes(1, 2)
        x = self.patch_embedding(ops, patches.reshape(len(patches), -1))
        x += self.positions.astype(x.dtype)
        for layer in self.layers:
            x = layer(ops, x)
        grid = self.norm(ops, x).reshape(shape.patches_per_side, shape.patches_per_side, -1)
        return self.connector(ops, _squares(grid, self.vision.merged_patches))
