"""Property-based inputs that every backend is run on."""

from array import array
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jetllama.kernels.batch import Batch, Span
from jetllama.models.rope import Rope
from jetllama.quantization.schemes import SCHEMES, quantize
from tests.compiling import quick_jit


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def tolerance(dtype):
    return 1e-5 if dtype == jnp.float32 else 1e-2


dtypes = st.sampled_from([np.dtype(jnp.float32), np.dtype(jnp.bfloat16)])


@st.composite
def matmuls(draw, schemes=(None, *SCHEMES)):
    """dtype, x, weight. x may end in padding, and may have an outlier channel."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype, scheme = draw(dtypes), draw(st.sampled_from(schemes))
    rows, columns = draw(st.integers(1, 20)), draw(st.sampled_from([1, 31, 32, 33, 97, 256, 1111]))
    channels = draw(
        st.integers(-(-24 // rows), 140)
    )  # Enough results for a norm to mean something.
    x = rng.standard_normal((rows + draw(st.integers(0, 3)), columns)).astype(jnp.bfloat16)
    x[rows:] = 0
    weight = rng.standard_normal((channels, columns), np.float32)
    return dtype, x.astype(np.float32), quantize(weight, scheme) if scheme else weight.astype(dtype)


@dataclass
class Ragged:
    """Sequences that hold `before` tokens, and add `added` more in one batch."""

    before: list[int]
    added: list[int]
    heads: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype
    int8: bool
    seed: int

    def inputs(self):
        rng, shape = (
            np.random.default_rng(self.seed),
            (self.heads + 2 * self.kv_heads, self.head_dim),
        )
        sizes = [before + added for before, added in zip(self.before, self.added)]
        return [
            rng.standard_normal((n, *shape)).astype(self.dtype).astype(np.float32) for n in sizes
        ]

    def steps(self, backend):
        """Poisoned pages, and (qkv, rotation, batch) for the step that fills them and the one tested."""
        size, inputs = backend.page_size(1, 1), self.inputs()
        width = -(-max(map(len, inputs)) // size)
        order = np.random.default_rng(self.seed).permutation(len(inputs) * width + 1)
        tables = [array("i", order[s * width : (s + 1) * width]) for s in range(len(inputs))]
        shapes = backend.page_shapes(len(order), self.kv_heads, size, self.head_dim, self.int8)
        poison = {"int8": -1, "uint16": 0x7FC0}
        pages = jax.tree.map(
            lambda s: np.full(s.shape, poison.get(s.dtype.name, np.nan), s.dtype), shapes
        )
        steps = []
        for starts, counts in (([0] * len(inputs), self.before), (self.before, self.added)):
            spans = [Span([0] * n, at + n, table) for at, n, table in zip(starts, counts, tables)]
            batch = Batch.pack(spans, 1 << (sum(counts) + 8).bit_length(), len(spans) + 1, width)
            qkv = np.zeros((batch.size, *inputs[0].shape[1:]), backend.activation_dtype)
            qkv[: sum(counts)] = np.concatenate(
                [x[at : at + n] for x, at, n in zip(inputs, starts, counts)]
            )
            rotation = quick_jit(lambda b: Rope().rotation(b.positions, self.head_dim))(batch)
            steps.append((qkv, np.asarray(rotation), batch))
        return pages, steps

    def run(self, backend):
        pages, steps = self.steps(backend)
        for qkv, rotation, batch in steps:
            out, pages = quick_jit(backend.attend)(qkv, rotation, pages, batch)
        out = np.asarray(out, np.float32)
        assert not out[sum(self.added) :].any(), "padding rows must come out as zeros"
        return out[: sum(self.added)]

    @property
    def tolerance(self):
        return 1e-2 if self.int8 else tolerance(self.dtype)


@st.composite
def ragged(draw, edges=(0, 1, 15, 16, 17, 63, 64, 65, 150), head_dims=(2, 16, 38, 64, 80, 128)):
    count = draw(st.integers(1, 4))
    before = draw(st.lists(st.sampled_from(edges), min_size=count, max_size=count))
    added = draw(
        st.lists(st.sampled_from([1, 1, 0, 2, 7, 16, 33, 131]), min_size=count, max_size=count)
    )
    added[-1] += not any(added)
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 4, 8]))
    head_dim, dtype, int8 = draw(st.sampled_from(head_dims)), draw(dtypes), draw(st.booleans())
    return Ragged(
        before, added, kv_heads * group, kv_heads, head_dim, dtype, int8, draw(st.integers(0, 99))
    )
