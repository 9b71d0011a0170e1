import ctypes
import logging
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jetllama.errors import ConfigError
from jetllama.kernels.activations import SWIGLU
from jetllama.kernels.batch import Batch
from jetllama.kernels.cpu import library, limits
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.select import select_backend
from jetllama.quantization.array import QuantizedArray
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from jetllama.step import Span
from tests.kernels import cases

F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")


@pytest.fixture(autouse=True, scope="module")
def native():
    assert library.load(), "the native kernels did not build"


@settings(max_examples=120)
@given(cases.matmuls())
def test_matmul_matches_portable(case):
    dtype, x, weight = case
    expected = jax.jit(PortableBackend(F32).matmul)(x, weight)
    actual = jax.jit(CpuBackend(dtype).matmul)(x, CpuBackend(dtype).pack(weight))
    assert cases.relative_error(actual, expected) < cases.tolerance(dtype)


@pytest.mark.slow
@settings(max_examples=20)
@given(cases.ragged())
@example(cases.WINDOWED)
@example(cases.CAPPED)
def test_attention_matches_portable(case):
    error = cases.relative_error(
        case.run(CpuBackend(case.dtype)), case.run(PortableBackend(case.dtype))
    )
    assert error < case.tolerance


@settings(max_examples=15)
@given(st.integers(1, 14), st.integers(1, 70), st.sampled_from([1e-3, 1, 200]))
def test_norm_and_swiglu_match_portable(rows, width, size):
    x = np.random.default_rng(width).standard_normal((rows, 2 * width), np.float32) * size
    x[0, 0] = abs(x[0, 0])

    def both(backend):
        return jax.jit(lambda x: (backend.swiglu(x), backend.rms_norm(x, x[0], 1e-5)))(x)

    for ours, portable in zip(both(CpuBackend(F32)), both(PortableBackend(F32))):
        assert cases.relative_error(ours, portable) < 1e-5


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_finite_fp8_value_decodes_exactly(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    values = values[np.isfinite(values.astype(np.float32))][:, None]
    scheme = "fp8_e5m2" if dtype == jnp.float8_e5m2 else "fp8_e4m3"
    weight = QuantizedArray(
        values, np.ones((len(values), 1), np.float32), None, STORED_SCHEMES[scheme], 1
    )
    out = CpuBackend(BF16).matmul(np.ones((1, 1), np.float32), CpuBackend(BF16).pack(weight))
    np.testing.assert_array_equal(out.T, values.astype(np.float32))


@pytest.mark.parametrize("scheme", [None, *STORED_SCHEMES])
@pytest.mark.parametrize(
    "channels, columns", [(70, 4100), (1270, 600)], ids=["bands and slabs", "wide tiles"]
)
def test_a_row_is_the_same_in_any_batch(scheme, channels, columns):
    rng, backend = np.random.default_rng(0), CpuBackend(BF16)
    x = rng.standard_normal((101, columns), np.float32)
    weight = rng.standard_normal((channels, columns)).astype(BF16)
    packed = backend.pack(quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight)
    together = backend.matmul(x, packed)
    for row in (0, 7, 50, 100):
        np.testing.assert_array_equal(backend.matmul(x[row : row + 1], packed)[0], together[row])


@pytest.mark.parametrize("scheme", [None, "int8_per_channel", "int4_blockwise"])
@pytest.mark.parametrize("rows", [1, 37])
def test_swiglu_is_the_same_inside_a_matmul(scheme, rows):
    rng, backend = np.random.default_rng(0), CpuBackend(BF16)
    x = np.pad(rng.standard_normal((rows, 2 * 70), np.float32), [(0, 3), (0, 0)])
    weight = rng.standard_normal((45, 70)).astype(BF16)
    packed = backend.pack(quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight)
    apart = backend.matmul(backend.swiglu(x), packed)
    np.testing.assert_array_equal(backend.linear(x, packed, activation=SWIGLU), apart)


def test_every_five_bit_level_decodes_exactly_in_every_column():
    values = ((np.arange(32)[:, None] + np.arange(32)) % 32 - 16).astype(np.int8)
    scales = np.ones((32, 1), np.float16)
    backend = CpuBackend(BF16)
    packed = backend.pack(
        QuantizedArray(values, scales, None, STORED_SCHEMES["int5_blocks_f16"], 32)
    )
    np.testing.assert_array_equal(backend.lookup(packed, np.arange(32)), values)
    product = backend.matmul(127 * np.eye(32, dtype=np.float32), packed)
    np.testing.assert_allclose(product.T, 127.0 * values, rtol=1e-6)


@pytest.mark.parametrize("int8", [False, True])
def test_chunks_sinks_and_a_shared_cache_match_portable(int8):
    """The last call is given other keys and values, which it must ignore."""
    case = cases.Ragged([40, 0, 22], [1, 50, 3], 6, 2, 16, F32, int8, seed=0)
    options = {"chunk": 23, "sinks": np.linspace(-2, 4, 6, dtype=np.float32)}

    def run(backend):
        pages, steps = case.steps(backend)
        attend = jax.jit(backend.attend, static_argnames=("chunk", "writes"))
        for qkv, rotation, batch in steps:
            out, pages = attend(qkv, rotation, pages, batch, **options)
        other = qkv.copy()  # The call above may still be reading `qkv`.
        other[:, case.heads :] = 7
        shared, _ = attend(other, rotation, pages, batch, writes=False, **options)
        np.testing.assert_array_equal(shared, out)
        return out

    assert cases.relative_error(run(CpuBackend(F32)), run(PortableBackend(F32))) < case.tolerance


def test_logits_lose_almost_nothing_to_an_outlier_channel():
    rng, backend = np.random.default_rng(0), CpuBackend(BF16)
    x, weight = (
        rng.standard_normal((9, 70), np.float32),
        quantize(rng.standard_normal((40, 70)), STORED_SCHEMES["int8_per_channel"]),
    )
    x[:, ::32] *= 30
    expected = PortableBackend(F32).matmul(x, weight)
    assert (
        cases.relative_error(backend.matmul(x, backend.pack(weight), precise=True), expected) < 1e-4
    )


@pytest.mark.parametrize(
    "scheme", ["int8_per_channel", "int8_blockwise", "int5_blocks_f16", "int4_blockwise"]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow_a_sum(scheme, sign):
    backend, x = CpuBackend(BF16), np.full((7, 2080), sign, np.float32)
    rows = np.ones((8, 2080))
    rows[:, ::32] = 0  # So that int4's other weights take its highest level.
    weight = quantize(rows, STORED_SCHEMES[scheme])
    expected = PortableBackend(F32).matmul(x, weight)
    assert cases.relative_error(backend.matmul(x, backend.pack(weight)), expected) < 1e-4


def test_nan_activations_are_not_rounded_away():
    backend, x = CpuBackend(BF16), np.ones((2, 64), np.float32)
    x[0, 3] = np.nan
    out = backend.matmul(
        x, backend.pack(quantize(np.ones((8, 64)), STORED_SCHEMES["int8_per_channel"]))
    )
    assert np.isnan(out[0]).all() and np.allclose(out[1], 64)


def test_two_threads_at_once_get_their_own_results():
    rng, backend = np.random.default_rng(0), CpuBackend(BF16)
    weight = backend.pack(
        quantize(rng.standard_normal((900, 512)), STORED_SCHEMES["int8_per_channel"])
    )
    inputs = [rng.standard_normal((rows, 512), np.float32) for rows in (3, 29)]
    matmul = jax.jit(backend.matmul)
    expected = [np.asarray(matmul(x, weight)) for x in inputs]

    def repeat(which):
        return all(
            np.array_equal(matmul(inputs[which], weight), expected[which]) for _ in range(300)
        )

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(repeat, range(2)))


def test_a_page_outside_the_kv_cache_is_an_error_not_a_write():
    backend = CpuBackend(F32)
    pages = jax.tree.map(
        lambda s: np.zeros(s.shape, s.dtype), backend.page_shapes(2, 1, 16, 8, False)
    )
    batch = Batch.pack([Span([0], 1, [array("i", [2])])], 1, 1, 1)
    with pytest.raises(Exception, match="outside the KV cache"):
        np.asarray(backend.attend(np.ones((1, 3, 8), F32), np.ones((1, 8), F32), pages, batch)[0])


def test_only_pages_before_the_window_may_be_missing():
    backend, case = CpuBackend(F32), cases.WINDOWED
    pages, (_, (qkv, rotation, batch)) = case.steps(backend)
    with pytest.raises(Exception, match="outside the KV cache"):
        np.asarray(backend.attend(qkv, rotation, pages, batch, window=case.window + 1)[0])


def test_a_softcap_far_above_the_scores_changes_nothing():
    """A tanh that is only right to 1e-7 in absolute terms would move these scores by 0.1."""
    backend, case = CpuBackend(F32), replace(cases.CAPPED, softcap=None)
    pages, ((qkv, rotation, batch), _) = case.steps(backend)
    capped, _ = backend.attend(qkv, rotation, pages, batch, softcap=1e6)
    plain, _ = backend.attend(qkv, rotation, pages, batch)
    assert cases.relative_error(capped, plain) < 1e-6


@pytest.mark.parametrize(
    "backend", [PortableBackend(F32), CpuBackend(F32)], ids=["portable", "cpu"]
)
@pytest.mark.parametrize(
    ("name", "value"), [("window", 0), ("window", -1), ("softcap", 0.0), ("softcap", np.inf)]
)
def test_a_meaningless_window_or_softcap_is_refused(backend, name, value):
    with pytest.raises(ValueError, match=f"`{name}` is {value}"):
        backend.attend(None, None, None, None, **{name: value})


OUT_OF_MEMORY_SCRIPT = """
import os, resource, jax, numpy as np, psutil
os.environ["JETLLAMA_NUM_THREADS"] = "2"
from jetllama.kernels.cpu import backend, library
library.load()
cpu = backend.CpuBackend(np.dtype("float32"))
# Made in NumPy, since JAX may free a temporary after the limit is set, which would make room.
rows = np.ones((16384, 4096), np.float32)
rows[::2, 0], rows[1::2, 0] = 0, 2  # Equal rows would be multiplied only once.
x = jax.device_put(rows)
weight = jax.device_put(cpu.pack(np.ones((1, 4096), np.float32)))
matmul = jax.jit(cpu.matmul).lower(x, weight).compile()
jax.block_until_ready((x, cpu.matmul(x[:64], weight)))
for room in (psutil.Process().memory_info().vms + x.nbytes // 2, -1):
    resource.setrlimit(resource.RLIMIT_AS, (room, -1))
    try:
        print(np.asarray(matmul(x, weight)).mean())
    except jax.errors.JaxRuntimeError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_kernel_that_runs_out_of_memory_raises_and_works_afterwards():
    done = subprocess.run(
        [sys.executable, "-c", OUT_OF_MEMORY_SCRIPT], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    failure, result = done.stdout.splitlines()
    assert "a CPU kernel ran out of memory" in failure and result == "4096.0"


OBSOLETE_HANDLER = """
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* obsolete(XLA_FFI_CallFrame* frame) {
  auto* query = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  query->metadata->api_version.major_version = -1;
  return nullptr;
}
"""


def test_kernels_for_an_ffi_that_xla_has_dropped_give_way_to_the_portable_ones(
    monkeypatch, caplog, tmp_path
):
    command = ["c++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-xc++", "-"]
    subprocess.run(
        [*command, "-o", tmp_path / "old.so"], input=OBSOLETE_HANDLER.encode(), check=True
    )
    available = library.instruction_sets()
    monkeypatch.setattr(library, "instruction_sets", lambda: available)
    monkeypatch.setattr(library, "_open", lambda _: ctypes.CDLL(tmp_path / "old.so"))
    monkeypatch.setattr(library, "_HANDLERS", ["obsolete"])
    jax.devices()
    assert library.load.__wrapped__() is None and "this JAX refuses them" in caplog.text


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [("instruction_sets", list, "neither AVX2"), ("find_spec", lambda _: None, "not built")],
)
def test_without_native_kernels_the_portable_ones_run_after_one_warning(
    monkeypatch, caplog, name, replacement, cause
):
    monkeypatch.setattr(library, name, replacement)
    monkeypatch.setattr(library, "load", library.functools.cache(library.load.__wrapped__))
    assert [select_backend("cpu", F32).name for _ in range(2)] == ["portable"] * 2
    (warning,) = [
        record.getMessage() for record in caplog.records if record.levelno == logging.WARNING
    ]
    assert cause in warning and "slower" in warning


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"a/b/cpu.max": "max 100000"}, 8),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_affinity_and_cgroup_limits(tmp_path, monkeypatch, files, threads):
    monkeypatch.delenv("JETLLAMA_NUM_THREADS", raising=False)
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda _: range(8), raising=False)
    files = {
        f"sys/fs/cgroup/{name}": text for name, text in {**files, "a/memory.max": "4096"}.items()
    }
    for name, text in {**files, "proc/self/cgroup": "4:cpu:/\n0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (limits.thread_count(tmp_path), limits.memory_bytes(tmp_path)) == (threads, 4096)
    monkeypatch.setenv("JETLLAMA_NUM_THREADS", "many")
    with pytest.raises(ConfigError, match="JETLLAMA_NUM_THREADS"):
        limits.thread_count(tmp_path)
