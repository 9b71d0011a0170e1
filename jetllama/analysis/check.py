"""Runs this device's kernels beside the portable ones, at the sizes of a real layer."""

import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jetllama.arrays import ceil_div
from jetllama.engine.devices import find_devices
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Span
from jetllama.kernels.select import select_backend
from jetllama.models.rope import Rope
from jetllama.quantization.schemes import SCHEMES, quantize

TOLERANCE = 1e-2
_BF16, _F32 = np.dtype("bfloat16"), np.dtype("float32")
_WIDTH, _HEADS, _KV_HEADS, _CONTEXT = 2048, 8, 2, 300
Run = Callable[[], jax.Array]


@dataclass(frozen=True)
class Comparison:
    kernel: str
    error: float  # Relative L2, against the portable kernel in float32.
    seconds: float
    portable_seconds: float

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def _noise(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(_BF16)


def _matmul(rows: int, scheme: str | None) -> Callable[[Backend], Run]:
    weight = quantize(_noise(_WIDTH, _WIDTH), scheme) if scheme else _noise(_WIDTH, _WIDTH)

    def prepare(backend: Backend) -> Run:
        x = _noise(rows, _WIDTH).astype(backend.activation_dtype)
        arguments, matmul = jax.device_put((x, backend.pack(weight))), jax.jit(backend.matmul)
        return lambda: matmul(*arguments)

    return prepare


def _attention(added: list[int], head_dim: int, int8: bool) -> Callable[[Backend], Run]:
    def prepare(backend: Backend) -> Run:
        size = backend.page_size(len(added), _CONTEXT)
        width = ceil_div(_CONTEXT + max(added), size)
        tables = [array("i", range(s, len(added) * width, len(added))) for s in range(len(added))]
        shapes = backend.page_shapes(len(added) * width, _KV_HEADS, size, head_dim, int8)
        pages = jax.tree.map(lambda shape: jax.numpy.zeros(shape.shape, shape.dtype), shapes)
        attend = jax.jit(backend.attend, donate_argnums=2)

        def step(before: int, counts: list[int]) -> Run:
            spans = [Span([0] * n, before + n, table) for n, table in zip(counts, tables)]
            batch = jax.device_put(Batch.pack(spans, sum(counts), len(spans), width))
            qkv = _noise(batch.size, _HEADS + 2 * _KV_HEADS, head_dim).astype(
                backend.activation_dtype
            )
            inputs = jax.device_put((qkv, Rope().rotation(batch.positions, head_dim)))

            def run() -> jax.Array:
                nonlocal pages
                out, pages = attend(*inputs, pages, batch)
                return jax.numpy.asarray(out)

            return run

        for before in range(0, _CONTEXT, 50):
            step(before, [50] * len(added))()
        return step(_CONTEXT, added)

    return prepare


def _seconds(run: Run) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run().block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _cases() -> Iterator[tuple[str, Callable[[Backend], Run]]]:
    for scheme in (None, *SCHEMES):
        for rows in (8, 256):
            yield f"matmul, {scheme or 'bfloat16'}, {rows} rows", _matmul(rows, scheme)
    for head_dim, int8 in ((64, False), (64, True), (128, False), (128, True)):
        for label, added in (("decode", [1] * 8), ("mixed", [1, 1, 99, 27])):
            pages = "int8" if int8 else "bfloat16"
            yield (
                f"attention, {pages}, head size {head_dim}, {label}",
                _attention(added, head_dim, int8),
            )


def check(backend: Backend | None = None) -> tuple[str, list[Comparison]]:
    """A description of the device, and a comparison for each kernel."""
    device = find_devices()[0]
    backend = backend or select_backend(device.platform, _BF16)
    results = []
    for name, prepare in _cases():
        ours, expected = prepare(backend), np.asarray(prepare(Backend(_F32))())
        error = np.linalg.norm(np.asarray(ours(), np.float32) - expected) / np.linalg.norm(expected)
        results.append(
            Comparison(name, float(error), _seconds(ours), _seconds(prepare(Backend(_BF16))))
        )
    return f"{backend.name} kernels on {device.device_kind}", results
