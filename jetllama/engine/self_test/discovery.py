"""Finds the kernel calls that a layout's programs will make, with no weights and no tracing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from flax import struct

from jetllama.checkpoint_convert.placement import abstract_model
from jetllama.engine.layout import Layout
from jetllama.engine.self_test.probes import AttentionProbe, MatmulProbe, Probe, WeightShape
from jetllama.kernels.backend import Backend
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.models.attention import Attention
from jetllama.quantization.array import Matrix


class _Unpacked(struct.PyTreeNode):
    """Stands in a model where a packed weight would be."""

    weight: WeightShape = struct.field(pytree_node=False)


@dataclass(frozen=True)
class _ShapeRecorder(PortableBackend):
    def pack(self, weight: Matrix) -> _Unpacked:
        return _Unpacked(WeightShape(weight.shape, getattr(weight, "scheme", None)))

    def pack_embedding(self, weight: Matrix, tied: bool) -> _Unpacked:
        return self.pack(weight)

    def pack_experts(self, stacked: Matrix, count: int) -> _Unpacked:
        return _Unpacked(self.pack(stacked).weight._replace(experts=count))


def _nodes(tree: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _needs_a_kernel(probe: MatmulProbe, backend: Backend) -> bool:
    """A backend packs a weight in a form of its own only for a kernel of its own."""

    def packed_form(packer: Backend) -> Any:
        abstract = probe.weight.abstract(backend.dtype)
        return jax.tree.structure(jax.eval_shape(lambda w: probe.weight.pack(packer, w), abstract))

    return bool(packed_form(backend) != packed_form(backend.without(*probe.kernels)))


def _calls(layout: Layout) -> Iterator[AttentionProbe | MatmulProbe]:
    partition, config = layout.partition, layout.model
    recorder = _ShapeRecorder(layout.backend.dtype)
    model = abstract_model(partition, layout.mesh, recorder, layout.formats)
    token_sizes = tuple(layout.token_buckets)
    for attention in _nodes(model.layers, Attention):
        kv_heads, head_dim = config.head_shape(attention)
        yield AttentionProbe(
            heads=config.heads // partition.devices,
            kv_heads=max(kv_heads // partition.devices, 1),
            head_dim=head_dim,
            int8=layout.int8_cache,
            window=attention.window,
            softcap=attention.softcap,
            page_size=layout.page_size,
            max_length=layout.length,
            max_sequences=layout.sequences,
            sizes=token_sizes,
        )
    for node in _nodes(model.layers, _Unpacked):
        # Each token has a row for each expert that it chooses.
        rows = config.experts.chosen if config.experts and node.weight.experts else 1
        devices = partition.devices if node.weight.experts and partition.expert_parallel else 1
        sizes = tuple(rows * size for size in token_sizes)
        yield MatmulProbe(node.weight, sizes, expert_devices=devices)
    for node in _nodes(model.head, _Unpacked):
        yield MatmulProbe(node.weight, tuple(layout.row_buckets), precise=True)


def probes_for(layout: Layout) -> list[Probe]:
    """One probe for each distinct call that goes to a kernel. Layers repeat their calls."""
    return [
        probe
        for probe in dict.fromkeys(_calls(layout))
        if isinstance(probe, AttentionProbe) or _needs_a_kernel(probe, layout.backend)
    ]
