import jax
import numpy as np
import pytest

from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels.cases import relative_error
from tests.processes import ROOT

WEIGHTS = np.random.default_rng(0).standard_normal((300, 2048), np.float32) * 0.02
# Bits for each weight, and the error that rounding Gaussian weights to that grid should give.
EXPECTED = {
    "int8_per_channel": (8, 0.009),
    "int8_blockwise": (8.5, 0.006),
    "int4_blockwise": (5, 0.078),
    "fp8_e4m3": (8, 0.028),
    "fp8_e5m2": (8, 0.055),
    "int8_blocks_f16": (8.5, 0.006),
    "int5_blocks_f16": (8.5, 0.047),
    "int4_blocks_f16": (5, 0.078),
    "fp8_blocks_f32": (9, 0.026),
    "mxfp4": (4.5, 0.125),
}


@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_size_and_error_are_the_schemes_own(scheme):
    quantized, (bits, error) = quantize(WEIGHTS, STORED_SCHEMES[scheme]), EXPECTED[scheme]
    assert 8 * sum(
        leaf.nbytes for leaf in jax.tree.leaves(quantized)
    ) / WEIGHTS.size == pytest.approx(bits, abs=0.02)
    assert 0.8 * error < relative_error(quantized.dequantize(), WEIGHTS) < error


@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_a_shard_of_the_quantized_is_the_same_rectangle(scheme):
    quantized, index = (
        quantize(WEIGHTS[:, :100], STORED_SCHEMES[scheme]),
        (slice(3, 9), slice(64, 100)),
    )
    np.testing.assert_array_equal(quantized[index].dequantize(), quantized.dequantize()[index])


@pytest.mark.parametrize("scheme", STORED_SCHEMES)
@pytest.mark.parametrize("value", [0, 0.5, -3e4])
def test_constant_rows_survive(scheme, value):
    if scheme == "mxfp4":  # Its scales are powers of two, so it needs a value with two bits.
        value = {-3e4: -3 * 2**13}.get(value, value)
    restored = quantize(np.full((2, 64), value, np.float32), STORED_SCHEMES[scheme]).dequantize()
    np.testing.assert_allclose(restored, value, rtol=5e-3, atol=1e-20)


@pytest.mark.parametrize("scheme", STORED_SCHEMES)
def test_a_schemes_name_is_written_once(scheme):
    source = "".join(path.read_text() for path in (ROOT / "jetllama").rglob("*.py"))
    assert source.count(f'"{scheme}"') == 1
