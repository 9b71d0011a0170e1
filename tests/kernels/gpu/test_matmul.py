"""The GPU's dense and grouped matmuls, in Pallas's interpreter, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.gpu import grouped_matmul, matmul, packing
from jetllama.kernels.gpu.matmul_tiling import Tiling, choose_tiling, tile_rows
from jetllama.quantization.array import QuantizedArray
from jetllama.quantization.rounding import abstract_quantized, quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels.gpu.interpreter import has_hopper, interpreter_params, needs_kernels

F32, BF16, F16 = np.dtype("float32"), np.dtype("bfloat16"), np.dtype("float16")
TOLERANCE = {BF16: 1e-2, F16: 2e-3}
COUNT = 5
UNCHOSEN = 3


def run(kernel, *arguments):
    return np.asarray(kernel(*arguments, interpret=None if has_hopper() else interpreter_params()))


def operands(scheme, dtype, rows, channels, columns):
    """The weight's rows and columns differ in size, so that a misplaced scale shows."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((channels, columns), F32)
    weight *= rng.uniform(0.2, 2, (channels, 1)) * rng.uniform(0.2, 2, columns)
    x = rng.standard_normal((rows, columns)).astype(dtype)
    return x, quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight.astype(dtype)


def dequantized(weight):
    return np.asarray(weight.dequantize() if isinstance(weight, QuantizedArray) else weight, F32)


def worst_row_error(actual, expected):
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual.astype(F32) - expected, axis=1)
    return np.max(errors / np.linalg.norm(expected, axis=1))


def packed_shapes(scheme, channels, columns):
    shapes = abstract_quantized((channels, columns), STORED_SCHEMES[scheme])
    return jax.eval_shape(packing.pack, shapes)


def size_in_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_matmul(scheme, dtype, rows, channels, columns, out_dtype=None):
    x, weight = operands(scheme, dtype, rows, channels, columns)
    ours = run(matmul.matmul, x, packing.pack(weight), out_dtype or dtype)
    assert ours.dtype == (out_dtype or dtype)
    assert worst_row_error(ours, x.astype(F32) @ dequantized(weight).T) < TOLERANCE[dtype]


@needs_kernels
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_every_scheme_matches_numpy(scheme, dtype):
    check_matmul(scheme, dtype, rows=5, channels=100, columns=250)


@needs_kernels
@settings(max_examples=8)
@given(
    scheme=st.sampled_from(list(STORED_SCHEMES)),
    rows=st.integers(1, 150),
    channels=st.integers(24, 260),
    columns=st.sampled_from([1, 33, 96, 160, 400, 1111]),
    out_dtype=st.sampled_from([BF16, F32]),
)
def test_any_shape_matches_numpy(scheme, rows, channels, columns, out_dtype):
    check_matmul(scheme, BF16, rows, channels, columns, out_dtype)


@needs_kernels
@pytest.mark.parametrize("scheme", ["int8_per_channel", "int4_blockwise"])
@pytest.mark.parametrize(
    "tiling, rows, channels, columns",
    [
        pytest.param(Tiling(8, 128, 2, 3), 8, 128, 15 * 128, id="uneven splits reuse stages"),
        pytest.param(Tiling(128, 256, 1, 3), 256, 512, 128, id="the widest tile"),
        pytest.param(Tiling(8, 64, 1, 3), 17 * 8, 128, 32, id="a second band of rows"),
    ],
)
def test_the_tilings_of_large_matrices(monkeypatch, scheme, tiling, rows, channels, columns):
    monkeypatch.setattr(matmul, "tile_rows", lambda _: tiling.rows)
    monkeypatch.setattr(matmul, "choose_tiling", lambda *_: tiling)
    monkeypatch.setattr(matmul, "matmul", matmul.matmul.__wrapped__)  # Keeps it out of jit's cache.
    check_matmul(scheme, BF16, rows, channels, columns)


@needs_kernels
@pytest.mark.parametrize("scheme", ["int8_blocks_f16", "int4_blocks_f16", "fp8_blocks_f32"])
def test_wider_scales_are_not_rounded_to_bfloat16(scheme):
    """Multiplying the identity gives the weights back, and each must have been rounded once."""
    _, weight = operands(scheme, BF16, rows=1, channels=64, columns=64)
    ours = run(matmul.matmul, np.eye(64, dtype=BF16), packing.pack(weight), F32)
    np.testing.assert_array_equal(ours.T, dequantized(weight).astype(BF16).astype(F32))


def check_grouped(scheme, experts, channels, columns):
    x, stacked = operands(scheme, BF16, len(experts), COUNT * channels, columns)
    matrices = dequantized(stacked).reshape(COUNT, channels, columns)
    expected = np.einsum("toi,ti->to", matrices[experts], x.astype(F32))
    (stacked.scales if scheme else stacked)[UNCHOSEN * channels :][:channels] = np.nan
    packed = packing.pack_experts(stacked, COUNT)
    ours = run(grouped_matmul.matmul, x, packed, experts.astype(np.int32))
    live = experts != NO_EXPERT
    assert ours.dtype == BF16 and not ours[~live].any()
    if live.any():
        assert worst_row_error(ours[live], expected[live]) < TOLERANCE[BF16]


@needs_kernels
@pytest.mark.parametrize("scheme", [None, *STORED_SCHEMES])
def test_each_row_is_multiplied_by_its_own_expert(scheme):
    """One expert needs two tiles, one has no rows and holds NaN, and some rows are padding."""
    experts = np.random.default_rng(0).permutation([NO_EXPERT] * 3 + [1] * 20 + [0, 4, 4])
    check_grouped(scheme, experts, channels=45, columns=96)


@needs_kernels
@pytest.mark.parametrize(
    "experts", [[4], [NO_EXPERT] * 2, [2, NO_EXPERT, 0]], ids=["one", "none", "two"]
)
def test_few_rows_of_experts_that_are_split(experts):
    check_grouped("int4_blockwise", np.array(experts), channels=128, columns=1024)


@pytest.mark.parametrize("columns", [96, 300])
@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_lookup_gives_the_stored_rows(scheme, columns):
    _, weight = operands(scheme, BF16, rows=1, channels=70, columns=columns)
    ids = np.array([69, 0, 7, 7])
    rows = jax.jit(matmul.lookup, static_argnums=2)(packing.pack(weight), ids, F32)
    np.testing.assert_allclose(rows, dequantized(weight)[ids], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_packing_shapes_agrees_with_packing_arrays(scheme):
    _, weight = operands(scheme, BF16, rows=1, channels=70, columns=300)
    packed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), packing.pack(weight))
    assert packed == packed_shapes(scheme, 70, 300)


@pytest.mark.parametrize(
    "scheme, shape", [("int4_blockwise", (50257, 768)), ("int8_blockwise", (2048, 96))]
)
def test_padding_wastes_few_bytes(scheme, shape):
    stored = abstract_quantized(shape, STORED_SCHEMES[scheme])
    assert size_in_bytes(packed_shapes(scheme, *shape)) < 1.01 * size_in_bytes(stored)


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_decode_has_one_row_tile_and_fills_the_multiprocessors(shape, rows):
    weight = packed_shapes("int4_blockwise", *shape)
    tiling = choose_tiling(weight, tile_rows(rows), row_tiles=1)
    assert tiling.rows >= rows
    assert tiling.splits * weight.padded_channels // tiling.channels >= 128


def test_float32_and_one_plain_matrix_are_left_to_xla():
    _, quantized = operands("int8_per_channel", BF16, rows=1, channels=8, columns=8)
    plain = np.zeros((8, 8), BF16)
    assert packing.supports(quantized, jnp.bfloat16) and packing.supports(quantized, F16)
    assert packing.supports(plain, BF16, count=2)
    assert not packing.supports(quantized, F32) and not packing.supports(plain, BF16)
