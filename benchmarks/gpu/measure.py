"""One measurement on this machine's first device, printed as JSON."""

import argparse
import json
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jetllama import EngineConfig
from jetllama.analysis import floors
from jetllama.analysis.check.timing import KernelCall, TimedProgram
from jetllama.engine.devices import find_devices
from jetllama.engine.layout import Layout
from jetllama.engine.runner import Runner
from jetllama.kernels.batch import Batch
from jetllama.kernels.select import backend_for
from jetllama.models.config import ModelConfig
from jetllama.models.presets import find_preset
from jetllama.step import Row, Span, Step
from jetllama.util.arrays import ceil_div

STEP_FLAGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int8": {"quantize_type": "int8_per_channel", "quantize_kv_cache": True},
    "int4": {"quantize_type": "int4_blockwise"},
}
_SAMPLES = 5
_LAUNCHES = 10  # They are queued at once, so that the device does not wait for the host.


class Workload(NamedTuple):
    model: ModelConfig
    sequences: int
    cached_tokens: int  # Of each sequence, in a decode step.
    prefill_tokens: int
    copy_bytes: int


def workload(toy: bool) -> Workload:
    """A quarter of Llama-3-8B's layers, which compile in the time that there is."""
    model = replace(find_preset("llama-3", "8b"), layers=8)
    if not toy:
        return Workload(model, 64, 1024, 4096, 4 << 30)
    model = replace(
        model, layers=1, embed=128, mlp=256, heads=4, kv_heads=2, head_dim=64, vocab=512
    )
    return Workload(model, 2, 40, 32, 1 << 20)


def seconds_of(launch: Callable[[], Any]) -> float:
    jax.block_until_ready(launch())
    samples = []
    for _ in range(_SAMPLES):
        start = time.perf_counter()
        for _ in range(_LAUNCHES):
            result = launch()
        jax.block_until_ready(result)
        samples.append((time.perf_counter() - start) / _LAUNCHES)
    return median(samples)


def random_on_device(like: Any) -> jax.Array:
    """Weights made on the host would take minutes. A kernel's time does not depend on their values."""
    noise: jax.Array = _noise(like.shape, np.dtype(like.dtype))
    return jax.device_put(noise, like.sharding) if like.sharding else noise


@partial(jax.jit, static_argnums=(0, 1))
def _noise(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    levels = jax.random.bits(jax.random.key(0), shape, jnp.uint8) % 32
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    return levels.astype(dtype) if is_integer else ((levels - 15.5) / 2048).astype(dtype)


def bandwidth(work: Workload) -> dict[str, Any]:
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    buffer = [jnp.zeros(work.copy_bytes // 4, jnp.int32)]

    def copy() -> jax.Array:
        buffer[0] = increment(buffer[0])
        return buffer[0]

    rate = 2 * work.copy_bytes / seconds_of(copy)
    return {"device": jax.devices()[0].device_kind, "bytes_per_second": rate}


def decode(work: Workload, kind: str, backend: str) -> dict[str, Any]:
    """The product's own forward and sampling programs, with the host's work to launch them."""
    config = EngineConfig(
        batch_size=work.sequences,
        max_cache_length=2 * work.cached_tokens,
        portable_kernels=backend == "portable",
        **STEP_FLAGS[kind],
    )
    layout = Layout.of(config, work.model, None, find_devices()[:1])
    runner = Runner(layout, jax.tree.map(random_on_device, layout.abstract_weights))
    state = runner.new_state()
    used = ceil_div(work.cached_tokens, layout.page_size)
    tables = np.random.default_rng(0).permutation(layout.pages)[: work.sequences * used]
    step = Step(
        [Span([1], work.cached_tokens, [array("i", table)]) for table in tables.reshape(-1, used)],
        [Row(hidden=number) for number in range(work.sequences)],
    )
    cached = work.sequences * work.cached_tokens
    parts = (
        floors.attention_work(layout, cached, scores=cached),
        floors.matmul_work(layout, work.sequences),
        floors.sampling_work(layout, work.sequences),
    )
    return {
        "kernels": layout.backend.name,
        "layers": work.model.layers,
        "seconds": seconds_of(lambda: runner.run(state, step)),
        "floor_bytes": sum(part.bytes_read for part in parts),
    }


def _our_prefill(work: Workload, portable: bool) -> tuple[str, KernelCall]:
    """It also applies RoPE and writes the cache, which cuDNN's call does not."""
    model, tokens = work.model, work.prefill_tokens
    backend = backend_for(find_devices()[0], np.dtype("bfloat16"), portable)
    page_size = backend.page_size(1, tokens)
    count = ceil_div(tokens, page_size)
    shapes = backend.page_shapes(count, model.kv_heads, page_size, model.head_dim, False)
    pages = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    batch = Batch.pack([Span([0] * tokens, tokens, [array("i", range(count))])], tokens, 1, count)
    shape = (tokens, model.heads + 2 * model.kv_heads, model.head_dim)
    rotation = np.ones((tokens, model.head_dim), np.float32)

    def kernel(qkv: jax.Array, pages: Any, shared: Any) -> Any:
        return backend.attend(qkv, shared[0], pages, shared[1])

    qkv = _noise(shape, np.dtype(backend.activation_dtype))
    return backend.name, KernelCall(kernel, qkv, pages, (rotation, batch))


def _cudnn_prefill(work: Workload) -> tuple[str, KernelCall]:
    model = work.model

    def kernel(qkv: Any, state: None, _: None) -> Any:
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn"), state

    qkv = [
        _noise((1, work.prefill_tokens, heads, model.head_dim), np.dtype("bfloat16"))
        for heads in (model.heads, model.kv_heads, model.kv_heads)
    ]
    return "cuDNN", KernelCall(kernel, qkv)


def prefill(work: Workload, kind: str) -> dict[str, Any]:
    name, call = _cudnn_prefill(work) if kind == "cudnn" else _our_prefill(work, kind == "portable")
    tokens = work.prefill_tokens
    return {
        "kernels": name,
        "tokens": tokens,
        "seconds": TimedProgram(call).seconds(_LAUNCHES),
        "flops": tokens * (tokens + 1) // 2 * work.model.heads * 4 * work.model.head_dim,
    }


def main() -> None:
    measurements: dict[str, Any] = {"bandwidth": bandwidth, "decode": decode, "prefill": prefill}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--toy", action="store_true")
    flags = parser.parse_args()
    find_devices()
    print(json.dumps(measurements[flags.measurement](workload(flags.toy), *flags.arguments)))


if __name__ == "__main__":
    main()
