"""The calls that a model makes to kernels, each with random inputs of the model's own shapes."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.backend import NO_EXPERT, Backend, Kernel
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.experts import SizedByRouting
from jetllama.quantization.array import Matrix
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import Scheme
from jetllama.step import Span
from jetllama.util.arrays import HostArray, ceil_div, pad_to

_LONG_CONTEXT = 1100  # Tokens beyond any window. The kernels split and loop over this many.
_SHORT_CONTEXTS = 150  # All other sequences have fewer cached tokens than this.
_INT8_RMS = 73  # The root mean square of uniformly random int8 values.
Results = list[jax.Array]  # Each is compared a row at a time.


class Probe(Protocol):
    """One call to a backend, at each of the sizes for which the model's programs are compiled."""

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels that the call may use, with the likeliest to be at fault first."""

    @property
    def sizes(self) -> tuple[int, ...]: ...

    def prepare(self, backend: Backend, *, one_program: bool) -> Callable[[int], Results]:
        """Puts the inputs on the device, and returns a function that makes the call at a size.

        With `one_program`, every size is padded to the largest, and the results are cut back.
        """


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> HostArray:
    return rng.standard_normal(shape, np.float32).astype(dtype)


def _random_like(rng: np.random.Generator, like: Any) -> HostArray:
    """Any bits for integers. Floats repeat a normal sample, since drawing them all is slow."""
    dtype, count = np.dtype(like.dtype), int(np.prod(like.shape))
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).reshape(like.shape)
    prime_length = 1_000_003  # So that no two rows repeat each other.
    return np.resize(_normal(rng, (min(count, prime_length),), dtype), like.shape)


class WeightShape(NamedTuple):
    """One device's shard of a matrix, or of a layer's experts stacked by rows."""

    shape: tuple[int, int]
    scheme: Scheme | None
    experts: int | None = None

    def abstract(self, dtype: Any) -> Matrix:
        if self.scheme is None:
            return jax.ShapeDtypeStruct(self.shape, dtype)
        return abstract_quantized(self.shape, self.scheme)

    def pack(self, backend: Backend, weight: Matrix) -> Any:
        if self.experts is None:
            return backend.pack(weight)
        return backend.pack_experts(weight, self.experts)


@dataclass(frozen=True)
class MatmulProbe:
    weight: WeightShape
    sizes: tuple[int, ...]
    precise: bool = False
    expert_devices: int = 1  # Under expert parallelism, how many devices share the rows.

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return (Kernel.MATMUL if self.weight.experts is None else Kernel.GROUPED_MATMUL,)

    def prepare(self, backend: Backend, *, one_program: bool) -> Callable[[int], Results]:
        rng = np.random.default_rng(0)
        weight = jax.tree.map(partial(_random_like, rng), self.weight.abstract(backend.dtype))
        packed = jax.device_put(self.weight.pack(backend, weight))
        if isinstance(packed, SizedByRouting):
            packed = packed.shared_among(self.expert_devices)
        largest, columns = max(self.sizes), self.weight.shape[1]
        # Small enough that a product with int8 levels stays within float16.
        x = (_normal(rng, (largest, columns), np.float32) / columns**0.5).astype(
            backend.activation_dtype
        )
        experts = rng.integers(NO_EXPERT, self.weight.experts or 0, largest, np.int32)

        @jax.jit
        def multiply(x: jax.Array, packed: Any, experts: jax.Array) -> jax.Array:
            if self.weight.experts is None:
                return backend.matmul(x, packed, self.precise)
            return backend.grouped_matmul(x, packed, experts)

        def call(size: int) -> Results:
            rows = largest if one_program else size
            return [multiply(x[:rows], packed, experts[:rows])[:size]]

        return call


@dataclass(frozen=True)
class AttentionProbe:
    """A step of decoded tokens and a prompt's chunk, over scattered pages of random history."""

    heads: int
    kv_heads: int
    head_dim: int
    int8: bool
    window: int | None
    softcap: float | None
    page_size: int
    max_length: int
    max_sequences: int
    sizes: tuple[int, ...]

    kernels = (Kernel.ATTENTION, Kernel.CACHE_WRITE)

    def prepare(self, backend: Backend, *, one_program: bool) -> Callable[[int], Results]:
        rng = np.random.default_rng(0)
        largest = max(self.sizes)
        shape = (largest, self.heads + 2 * self.kv_heads, self.head_dim)
        qkv = _normal(rng, shape, backend.activation_dtype)
        angles = rng.uniform(0, 2 * np.pi, (largest, self.head_dim // 2))
        rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
        steps = {size: self._spans(size) for size in self.sizes}
        page_count = max(sum(len(span.tables[0]) for span in spans) for spans in steps.values())
        history = self._random_pages(rng, backend, page_count)
        attend = jax.jit(
            partial(backend.attend, window=self.window, softcap=self.softcap), donate_argnums=2
        )

        def call(size: int) -> Results:
            rows = largest if one_program else size
            table_width = ceil_div(self.max_length, self.page_size)
            batch = Batch.pack(steps[size], rows, min(rows, self.max_sequences), table_width)
            pages = jax.tree.map(jnp.array, history)
            out, pages = attend(pad_to(qkv[:size], rows), rotation[:rows], pages, batch)
            return [out[:size], *jax.tree.leaves(pages)]

        return call

    def _spans(self, size: int) -> list[Span]:
        """The first sequence is long. The last has a chunk, and the step ends in a padding row."""
        sequences = max(min(self.max_sequences, size - 1), 1)
        added = [1] * (sequences - 1) + [max(size - sequences, 1)]
        cached = [37 * number % _SHORT_CONTEXTS for number in range(sequences)]
        cached[0] = (self.window or 0) + _LONG_CONTEXT
        lengths = [min(old + new, self.max_length) for old, new in zip(cached, added)]
        page_ends = np.cumsum([ceil_div(length, self.page_size) for length in lengths])
        tables = np.split(np.random.default_rng(size).permutation(page_ends[-1]), page_ends[:-1])
        return [
            Span([0] * min(new, length), length, [array("i", table)])
            for new, length, table in zip(added, lengths, tables)
        ]

    def _random_pages(self, rng: np.random.Generator, backend: Backend, count: int) -> Pages:
        """Keys and values of about 1 in size, however the backend lays them out."""
        like = backend.page_shapes(count, self.kv_heads, self.page_size, self.head_dim, self.int8)
        if like.scales is None:
            floats = jax.ShapeDtypeStruct(like.values.shape, backend.dtype)
            return Pages(_random_like(rng, floats).view(like.values.dtype), None)
        scales = rng.uniform(0.5, 1.5, like.scales.shape) / _INT8_RMS
        return Pages(_random_like(rng, like.values), scales.astype(np.float32))
