"""Every native build that this machine can run or emulate, against the portable kernels."""

import json
import platform
import shutil
import subprocess
from enum import IntEnum
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings

from jetllama.engine.sampling.sampler import SamplerState, sample
from jetllama.kernels.activations import Activation
from jetllama.kernels.backend import LoraWeights
from jetllama.kernels.cpu import library, packing
from jetllama.kernels.cpu.backend import ACTIVATIONS, NO_SOFTCAP, NO_WINDOW, CpuBackend
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from jetllama.step import Row, SamplingOptions, StepOutput, pack_rows
from tests.kernels import cases, test_delta_rule, test_grouped_matmul

pytestmark = pytest.mark.slow
NATIVE = Path(library.__file__).parent / "native"
FLAGS = json.loads((NATIVE / "flags.json").read_text())
PORTABLE = PortableBackend(np.dtype("float32"))
PAGE_TYPES = ["float32", "uint16", "int16", "int8"]
Kernel = IntEnum(
    "Kernel",
    "MATMUL RMS_NORM SWIGLU ATTENTION LOW_RANK GROUPED_MATMUL SAMPLE ROW_SUMS DELTA_RULE LINEAR "
    "LAYER_NORM",
    start=0,
)


def matmul_case(dtype, x, weight):
    packed = packing.pack(weight)
    format_id, terms = packing.FORMATS.index(packed.format), (dtype != "float32") * (1 + len(x) % 2)
    sizes = [Kernel.MATMUL, *x.shape, weight.shape[0], format_id, terms]
    expected = jax.jit(PORTABLE.matmul)(x, weight)
    return sizes, [x, packed.words], expected, cases.tolerance(dtype)


def large_matmul_case(scheme, rows, columns, channels):
    random, dtype = np.random.default_rng(0), np.dtype("bfloat16")
    x = random.standard_normal((rows, columns)).astype(dtype).astype(np.float32)
    weight = random.standard_normal((channels, columns)).astype(dtype)
    return matmul_case(dtype, x, quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight)


def linear_case(activation):
    """It ends with rows that are alike, as a padded batch does."""
    random = np.random.default_rng(0)
    x = 4 * random.standard_normal((9, 37 * (1 + activation.gated)), np.float32)
    x[6:] = 0 if activation.gated else x[6]
    weight = random.standard_normal((45, 37), np.float32)
    expected = PORTABLE.linear(x, weight, weight[:, 0], activation=activation)
    sizes = [Kernel.LINEAR, 9, 37, 45, ACTIVATIONS.index(activation.name), activation.gated]
    return sizes, [x, packing.pack(weight).words, weight[:, 0].copy()], expected, 1e-5


def grouped_matmul_case(scheme):
    dtype, count = np.dtype("bfloat16"), test_grouped_matmul.COUNT
    x, stacked, experts, expected = test_grouped_matmul.operands(scheme, dtype, 20, 100, 45)
    packed = packing.pack_experts(stacked, count)
    format_id = packing.FORMATS.index(packed.format)
    sizes = [Kernel.GROUPED_MATMUL, *x.shape, expected.shape[1], format_id, 1, count]
    return sizes, [x, packed.words, experts], expected, cases.tolerance(dtype)


def delta_rule_case(shape):
    """The second step of sequences that start, stay in one state, and move to another."""
    case = test_delta_rule.Case(shape, key_heads=2, before=[0, 3, 16], added=[5, 1, 20])
    states, (first, second) = case.steps()
    _, states = jax.jit(PORTABLE.delta_rule)(*first[:3], states, first[3])
    x, gates, rule, batch = second
    expected, _ = jax.jit(PORTABLE.delta_rule)(x, gates, rule, states, batch)
    count, key_heads, rows, _ = states.values.shape
    sizes = [Kernel.DELTA_RULE, len(x), *batch.table.shape, batch.page_size, count, rows, key_heads]
    sizes += [key_heads * shape.group, *shape[1:]]
    arrays = [x, gates, rule.convolution.T, rule.log_rates, rule.step_biases]
    return sizes, [*arrays, batch.starts, batch.lengths, batch.table, states.values], expected, 1e-4


def sampling_case():
    width, vocab = 128, 101
    choices = [
        SamplingOptions(),
        SamplingOptions(temperature=1),
        SamplingOptions(temperature=2, top_k=5),
        SamplingOptions(temperature=2, top_p=0.6),
        SamplingOptions(temperature=2, min_p=0.3),
        SamplingOptions(temperature=1, masked=True),
        SamplingOptions(
            adjusted=True, repetition_penalty=3, presence_penalty=1, frequency_penalty=1
        ),
    ] * 3
    count, random = len(choices), np.random.default_rng(0)
    options = [each._replace(seed_low=i, logprobs=True).pack() for i, each in enumerate(choices)]
    rows = pack_rows([Row(i, slot=i, options=each) for i, each in enumerate(options)], count)
    logits, bias = random.standard_normal((2, count, width), np.float32)
    masks = random.integers(0, 2**32, (count, width // 32), np.uint32)
    counts = random.integers(0, 6, (count, width), np.int32)
    state = SamplerState(np.zeros(count, np.int32), counts, bias)
    packed, _ = jax.jit(lambda *arrays: sample(*arrays, vocab))(logits, rows, masks, state)
    output = StepOutput.unpack(packed)
    expected = np.column_stack([output.tokens, output.logprobs])
    arrays = [logits, rows, masks, bias, counts, state.last]
    return [Kernel.SAMPLE, count, width, vocab], arrays, expected, 1e-6


@pytest.fixture(scope="module")
def harness_cases():
    """(sizes, arrays, expected, tolerance) for each case."""
    found = [sampling_case(), *map(grouped_matmul_case, ["int8_per_channel", "int4_blockwise"])]
    found += [linear_case(Activation(name, g)) for name in ACTIVATIONS[1:] for g in (False, True)]
    found += map(delta_rule_case, test_delta_rule.SHAPES)
    for scheme in (
        None,
        "int8_per_channel",
        "int8_blockwise",
        "int5_blocks_f16",
        "int4_blockwise",
        "mxfp4",
    ):
        # One row, with enough panels that each of the harness's threads reads several at once.
        found += [large_matmul_case(scheme, 1, 70, channels) for channels in (1201, 1270)]
        found.append(large_matmul_case(scheme, 74, 4100, 19))  # Slabs, and widened panels.

    @settings(max_examples=80)
    @given(cases.matmuls())
    def add_matmul(case):
        found.append(matmul_case(*case))

    @settings(max_examples=16)
    @given(cases.ragged())
    @example(cases.WINDOWED)
    @example(cases.CAPPED)
    def add_attention(case):
        pages, steps = case.steps(CpuBackend(case.dtype))
        arrays = [pages.values]
        for qkv, rotation, batch in steps:
            arrays += [qkv, rotation, batch.starts, batch.lengths, batch.table]
        sizes = [Kernel.ATTENTION, steps[0][2].size, batch.size, *batch.table.shape]
        sizes += [
            len(pages.values),
            case.heads,
            case.kv_heads,
            case.head_dim,
            PAGE_TYPES.index(pages.values.dtype.name),
        ]
        sizes.append(case.window or NO_WINDOW)
        arrays.append(np.float32(case.softcap or NO_SOFTCAP))
        expected = case.run(PortableBackend(case.dtype))
        expected = np.pad(expected, [(0, batch.size - len(expected)), (0, 0), (0, 0)])
        found.append((sizes, arrays, expected, case.tolerance))

    add_matmul()
    add_attention()
    for rows, width in ((1, 1), (13, 37), (7, 64)):
        x = np.random.default_rng(0).standard_normal((rows, 2 * width), np.float32)
        normalized = PORTABLE.rms_norm(x, x[0], 1e-5)
        found.append(([Kernel.RMS_NORM, *x.shape], [x, x[0]], normalized, 1e-5))
        normalized = PORTABLE.layer_norm(x, x[0], x[-1], 1e-5, residual=x * x)
        found.append(([Kernel.LAYER_NORM, *x.shape], [x, x * x, x[0], x[-1]], normalized, 1e-5))
        found.append(([Kernel.ROW_SUMS, *x.shape], [x], PORTABLE.row_sums(x), 1e-5))
        found.append(([Kernel.SWIGLU, rows, width], [x], PORTABLE.swiglu(x), 1e-5))
    for rows, columns, widths, rank in ((1, 1, (1,), 1), (23, 37, (70, 5, 16), 3)):
        random = np.random.default_rng(0)
        x, y = (random.standard_normal((rows, n), np.float32) for n in (columns, sum(widths)))
        shapes = (3, len(widths), rank, columns), (3, rank, sum(widths))
        a, b = (random.standard_normal(shape).astype("bfloat16") for shape in shapes)
        lora_slots = random.integers(-1, 3, rows, np.int32)
        sizes = [Kernel.LOW_RANK, rows, columns, sum(widths), 3, len(widths), rank, *widths]
        expected = PORTABLE.add_low_rank(y, x, LoraWeights(a, b, widths), lora_slots)
        found.append((sizes, [x, y, a, b, lora_slots], expected, 1e-5))
    return found


def check(harness_cases, tmp_path, compiler, flags, launcher=()):
    program, source = tmp_path / "harness", Path(__file__).with_name("harness.cc")
    subprocess.run(
        [compiler, *FLAGS["common"], *flags, f"-I{NATIVE}", source, "-o", program], check=True
    )
    script = bytearray()
    for sizes, arrays, expected, _ in harness_cases:
        arrays = [np.array(sizes, np.int64), np.full(expected.shape, np.nan, np.float32), *arrays]
        script += np.int64(len(arrays)).tobytes()
        script += b"".join(np.int64(a.nbytes).tobytes() + a.tobytes() for a in arrays)
    done = subprocess.run([*launcher, program], input=script, capture_output=True, timeout=600)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    results = np.frombuffer(done.stdout, np.float32)
    for sizes, _, expected, tolerance in harness_cases:
        actual, results = np.split(results, [expected.size])
        assert cases.relative_error(actual.reshape(expected.shape), expected) < tolerance, sizes


@pytest.mark.parametrize("name", library.instruction_sets())
def test_each_build_is_right_and_clean_under_asan_and_ubsan(harness_cases, tmp_path, name):
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    sanitize = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    check(harness_cases, tmp_path, "c++", [*FLAGS[machine][name], *sanitize])


def test_the_neon_build_is_right_under_emulation(harness_cases, tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    flags = [*FLAGS["aarch64"]["neon"], "-static"]
    check(
        harness_cases,
        tmp_path,
        "aarch64-linux-gnu-g++",
        flags,
        ["qemu-aarch64", "-cpu", "neoverse-n1"],
    )
