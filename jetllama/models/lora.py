"""Which of a model's matmuls LoRA adapters can change, and how they are applied for a step.

An adapter is sharded as its weight is. Where a matmul's outputs are split, every device has all of
`a` and its own shard of `b`. Where the inputs are split, it has all of `b` and a shard of `a`, and
the update is added to the partial sums before their all-reduce. So adapters add no traffic between
devices.
"""

from typing import Any

import jax

from jetllama.kernels.backend import LoraWeights
from jetllama.models.config import ModelConfig
from jetllama.models.decoder import Decoder
from jetllama.models.layers import Linear
from jetllama.models.tensors import Axis, Tensor

LoraBank = tuple[LoraWeights, ...]  # The loaded adapters, with an entry for each adaptable matmul.


def _is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def _adaptable_by_position(config: ModelConfig) -> dict[int, tuple[Tensor, ...]]:
    """The tensors of each `Linear` in the layers, by its position. Routers are left out.

    Experts are not `Linear`s, so they are left out too.
    """
    linears = filter(_is_linear, jax.tree.leaves(config.skeleton.layers, is_leaf=_is_linear))
    return {
        position: linear.weight.tensors
        for position, linear in enumerate(linears)
        if Axis.EXPERTS not in linear.weight.tensors[0].axes
    }


def adaptable_matmuls(config: ModelConfig) -> list[tuple[Tensor, ...]]:
    """The projections of each matmul that an adapter may change."""
    return list(_adaptable_by_position(config).values())


def tower_projections(config: ModelConfig) -> list[Tensor]:
    """The vision tower's matrices, into which an adapter can only be merged."""
    nodes = jax.tree.leaves(config.skeleton.tower, is_leaf=_is_linear)
    return [tensor for node in filter(_is_linear, nodes) for tensor in node.weight.tensors]


def with_adapters(
    model: Decoder, config: ModelConfig, bank: LoraBank, lora_slots: jax.Array
) -> Decoder:
    """Returns the model in which token t goes through the adapter in `lora_slots[t]`."""
    nodes, structure = jax.tree.flatten(model.layers, is_leaf=_is_linear)
    linears = [index for index, node in enumerate(nodes) if _is_linear(node)]
    for position, factors in zip(_adaptable_by_position(config), bank, strict=True):
        index = linears[position]
        nodes[index] = nodes[index].replace(adapters=(factors, lora_slots))
    return model.replace(layers=jax.tree.unflatten(structure, nodes))
