"""Property-based inputs that every backend is run on."""

from array import array
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jetllama.kernels.batch import Batch
from jetllama.models.rope import Rope
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from jetllama.step import Span

NO_SUCH_PAGE = 1 << 24  # Far outside any KV cache.


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def tolerance(dtype):
    return 1e-5 if dtype == jnp.float32 else 1e-2


TPU_DTYPES = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16))
DTYPES = (*TPU_DTYPES, np.dtype(jnp.float16))


@st.composite
def matmuls(draw, schemes=(None, *STORED_SCHEMES), dtypes=DTYPES):
    """Draws (dtype, x, weight). x may end in padding, and may have an outlier channel."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype, scheme = draw(st.sampled_from(dtypes)), draw(st.sampled_from(schemes))
    rows, columns = draw(st.integers(1, 20)), draw(st.sampled_from([1, 31, 32, 33, 97, 256, 1111]))
    # There must be enough results for a norm to mean something.
    channels = draw(st.integers(-(-24 // rows), 140))
    x = rng.standard_normal((rows + draw(st.integers(0, 3)), columns)).astype(jnp.bfloat16)
    x[rows:] = 0
    weight = rng.standard_normal((channels, columns), np.float32)
    return (
        dtype,
        x.astype(np.float32),
        quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight.astype(dtype),
    )


@partial(jax.jit, static_argnames="head_dim")
def rotation_of(batch, head_dim):
    return Rope().rotation(batch.positions, head_dim)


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
    window: int | None = None
    softcap: float | None = None

    def inputs(self):
        """Each sequence's qkv. Scores spread over at least softcap / 4, so that the cap matters."""
        rng = np.random.default_rng(self.seed)
        sequences = []
        for before, added in zip(self.before, self.added):
            qkv = rng.standard_normal(
                (before + added, self.heads + 2 * self.kv_heads, self.head_dim)
            )
            qkv[:, : self.heads] *= max(1, (self.softcap or 0) / 4)
            sequences.append(qkv.astype(self.dtype).astype(np.float32))
        return sequences

    @property
    def expired(self):
        """For each sequence, how many cached tokens are outside the window of every new token."""
        return [max(0, n - self.window + 1) if self.window else 0 for n in self.before]

    def steps(self, backend):
        """Poisoned pages, and (qkv, rotation, batch) for a step that fills them and a tested step.

        Expired tokens are cached as NaN, and the tested step's table has NO_SUCH_PAGE for each page
        that holds nothing else.
        """
        size, inputs = backend.page_size(1, 1), self.inputs()
        width = -(-max(map(len, inputs)) // size)
        order = np.random.default_rng(self.seed).permutation(len(inputs) * width + 1)
        tables = [array("i", order[s * width : (s + 1) * width]) for s in range(len(inputs))]
        shapes = backend.page_shapes(len(order), self.kv_heads, size, self.head_dim, self.int8)
        poison = {"int8": -1, "uint16": 0x7FC0, "int16": 0x7E00}
        pages = jax.tree.map(
            lambda s: np.full(s.shape, poison.get(s.dtype.name, np.nan), s.dtype), shapes
        )
        for qkv, expired in zip(inputs, self.expired):
            qkv[:expired, self.heads :] = np.nan
        steps = []
        for starts, counts in (([0] * len(inputs), self.before), (self.before, self.added)):
            spans = [Span([0] * n, at + n, [table]) for at, n, table in zip(starts, counts, tables)]
            batch = Batch.pack(spans, 1 << (sum(counts) + 8).bit_length(), len(spans) + 1, width)
            qkv = np.zeros((batch.size, *inputs[0].shape[1:]), backend.activation_dtype)
            qkv[: sum(counts)] = np.concatenate(
                [x[at : at + n] for x, at, n in zip(inputs, starts, counts)]
            )
            steps.append((qkv, np.asarray(rotation_of(batch, self.head_dim)), batch))
        for table, expired in zip(batch.table, self.expired):
            table[: expired // size] = NO_SUCH_PAGE
        return pages, steps

    def run(self, backend):
        pages, steps = self.steps(backend)
        attend = jax.jit(partial(backend.attend, window=self.window, softcap=self.softcap))
        for qkv, rotation, batch in steps:
            out, pages = attend(qkv, rotation, pages, batch)
        out = np.asarray(out, np.float32)
        assert not out[sum(self.added) :].any(), "padding rows must come out as zeros"
        return out[: sum(self.added)]

    @property
    def tolerance(self):
        return 1e-2 if self.int8 else tolerance(self.dtype)


# Windows that start on a page's last slot, on its first and inside it, and one not yet full.
WINDOWED = Ragged([166, 167, 300, 3], [1, 1, 131, 2], 3, 1, 64, np.dtype("float32"), True, 0, 40)
# A case with Gemma 2's soft cap.
CAPPED = Ragged([40, 0], [1, 33], 4, 2, 16, np.dtype("float32"), False, 0, softcap=50.0)


@st.composite
def ragged(
    draw,
    edges=(0, 1, 15, 16, 17, 63, 64, 65, 150),
    head_dims=(2, 16, 38, 64, 80, 128),
    dtypes=DTYPES,
):
    count = draw(st.integers(1, 4))
    before = draw(st.lists(st.sampled_from(edges), min_size=count, max_size=count))
    added = draw(
        st.lists(st.sampled_from([1, 1, 0, 2, 7, 16, 33, 131]), min_size=count, max_size=count)
    )
    added[-1] += not any(added)
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 4, 8]))
    head_dim, dtype, int8 = (
        draw(st.sampled_from(head_dims)),
        draw(st.sampled_from(dtypes)),
        draw(st.booleans()),
    )
    seed = draw(st.integers(0, 99))
    window = draw(st.none() | st.sampled_from([17, 1, 2, 16, 50, 128, 129, 4096]))
    softcap = draw(st.none() | st.sampled_from([2.0, 0.5, 4.0]))
    return Ragged(
        before, added, kv_heads * group, kv_heads, head_dim, dtype, int8, seed, window, softcap
    )
