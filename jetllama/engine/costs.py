"""Estimates a model's costs on its device, from its shapes."""

from jetllama.engine.layout import Layout
from jetllama.scheduler.costs import Costs

# The arithmetic that a device does while one byte comes from the host's memory. An H100 sustains
# some 500 TFLOP/s beside a link of 25 GB/s, and a TPU v5e some 100 beside 10.
_FLOPS_PER_RESTORED_BYTE_ON_ACCELERATOR = 15_000
_FLOPS_PER_RESTORED_BYTE_ON_CPU = 50


def estimate_costs(layout: Layout) -> Costs:
    model = layout.model
    token_flops = sum(
        2 * layout.partition.parameters_per_device(tensor) * model.usage_probability(tensor)
        for tensor in model.tensors.values()
        if tensor.in_layer
    )
    attention_flops = 4 * model.heads * model.head_dim / layout.partition.devices
    on_cpu = layout.mesh.devices.flat[0].platform == "cpu"
    per_byte = (
        _FLOPS_PER_RESTORED_BYTE_ON_CPU if on_cpu else _FLOPS_PER_RESTORED_BYTE_ON_ACCELERATOR
    )
    paged_layers = sum(len(group.layers) for group in layout.cache_groups if not group.has_states)
    return Costs(
        attention=attention_flops / token_flops,
        restore=per_byte * layout.page_bytes / paged_layers / token_flops,
    )
