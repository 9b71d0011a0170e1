"""Every build of the native kernels that this machine can run or emulate, against the portable ones."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings

from jetllama.kernels.backend import LowRank
from jetllama.kernels.cpu import library, packing
from jetllama.kernels.cpu.backend import NO_CAP, NO_WINDOW, CpuBackend
from jetllama.kernels.portable.backend import PortableBackend
from tests.compiling import quick_jit
from tests.kernels import cases

pytestmark = pytest.mark.slow
NATIVE = Path(library.__file__).parent / "native"
FLAGS = json.loads((NATIVE / "flags.json").read_text())
PORTABLE = PortableBackend(np.dtype("float32"))


@pytest.fixture(scope="module")
def work():
    """(sizes, arrays, expected, tolerance) for each case."""
    found = []

    @settings(max_examples=80)
    @given(cases.matmuls())
    def add_matmul(case):
        dtype, x, weight = case
        packed = packing.pack(weight)
        sizes = [
            0,
            *x.shape,
            weight.shape[0],
            packing.FORMATS.index(packed.format),
            (dtype != "float32") * (1 + len(x) % 2),
        ]
        expected = quick_jit(PORTABLE.matmul)(x, weight)
        found.append((sizes, [x, packed.words], expected, cases.tolerance(dtype)))

    @settings(max_examples=16)
    @given(cases.ragged())
    @example(cases.WINDOWED)
    @example(cases.CAPPED)
    def add_attention(case):
        pages, steps = case.steps(CpuBackend(case.dtype))
        arrays = [pages.values]
        for qkv, rotation, batch in steps:
            arrays += [qkv, rotation, batch.starts, batch.lengths, batch.table]
        sizes = [3, steps[0][2].size, batch.size, *batch.table.shape, len(pages.values)]
        sizes += [case.heads, case.kv_heads, case.head_dim, pages.values.itemsize]
        sizes.append(case.window or NO_WINDOW)
        arrays.append(np.float32(case.softcap or NO_CAP))
        expected = case.run(PortableBackend(case.dtype))
        expected = np.pad(expected, [(0, batch.size - len(expected)), (0, 0), (0, 0)])
        found.append((sizes, arrays, expected, case.tolerance))

    add_matmul()
    add_attention()
    for rows, width in ((1, 1), (13, 37), (7, 64)):
        x = np.random.default_rng(0).standard_normal((rows, 2 * width), np.float32)
        found.append(([1, *x.shape], [x, x[0]], PORTABLE.rms_norm(x, x[0], 1e-5), 1e-5))
        found.append(([2, rows, width], [x], PORTABLE.swiglu(x), 1e-5))
    for rows, columns, widths, rank in ((1, 1, (1,), 1), (23, 37, (70, 5, 16), 3)):
        random = np.random.default_rng(0)
        x, y = (random.standard_normal((rows, n), np.float32) for n in (columns, sum(widths)))
        shapes = (3, len(widths), rank, columns), (3, rank, sum(widths))
        a, b = (random.standard_normal(shape).astype("bfloat16") for shape in shapes)
        places = random.integers(-1, 3, rows, np.int32)
        sizes = [4, rows, columns, sum(widths), 3, len(widths), rank, *widths]
        expected = PORTABLE.add_low_rank(y, x, LowRank(a, b, widths), places)
        found.append((sizes, [x, y, a, b, places], expected, 1e-5))
    return found


def check(work, tmp_path, compiler, flags, launcher=()):
    program, source = tmp_path / "harness", Path(__file__).with_name("harness.cc")
    subprocess.run(
        [compiler, *FLAGS["common"], *flags, f"-I{NATIVE}", source, "-o", program], check=True
    )
    script = bytearray()
    for sizes, arrays, expected, _ in work:
        arrays = [np.array(sizes, np.int64), np.full(expected.shape, np.nan, np.float32), *arrays]
        script += np.int64(len(arrays)).tobytes()
        script += b"".join(np.int64(a.nbytes).tobytes() + a.tobytes() for a in arrays)
    done = subprocess.run([*launcher, program], input=script, capture_output=True, timeout=600)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    results = np.frombuffer(done.stdout, np.float32)
    for sizes, _, expected, tolerance in work:
        actual, results = np.split(results, [expected.size])
        assert cases.relative_error(actual.reshape(expected.shape), expected) < tolerance, sizes


@pytest.mark.parametrize("name", library.instruction_sets())
def test_each_build_is_right_and_clean_under_asan_and_ubsan(work, tmp_path, name):
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    sanitize = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    check(work, tmp_path, "c++", [*FLAGS[machine][name], *sanitize])


def test_the_neon_build_is_right_under_emulation(work, tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    flags = [*FLAGS["aarch64"]["neon"], "-static"]
    check(work, tmp_path, "aarch64-linux-gnu-g++", flags, ["qemu-aarch64", "-cpu", "neoverse-n1"])
