"""Each backend's grouped matmul, against NumPy."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.select import select_backend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.experts import GroupedLinear
from jetllama.models.mesh import MESH_AXIS
from jetllama.quantization.rounding import abstract_quantized, quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels import cases

F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")
COUNT = 5
UNCHOSEN = 3
TPU_SCHEMES = [name for name in STORED_SCHEMES if name != "mxfp4"]  # That one is left to XLA.
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", num_cores_or_threads=2)
BACKENDS = {
    "cpu": partial(select_backend, "cpu"),
    "portable": partial(select_backend, "cpu", portable=True),
    "tpu": partial(TpuBackend, interpret=STRICT),
}


@cache
def operands(scheme, dtype, rows, columns, channels):
    """One expert has most of the rows, one has none and holds NaN, and some rows are padding."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)).astype(BF16).astype(F32)
    experts = rng.choice([NO_EXPERT, 0, 1, 2, 4], rows, p=[0.1, 0.1, 0.6, 0.1, 0.1])
    stacked = rng.standard_normal((COUNT * channels, columns), F32).astype(dtype)
    if scheme:
        stacked = quantize(stacked, STORED_SCHEMES[scheme])
    plain = np.asarray(stacked.dequantize() if scheme else stacked, F32).reshape(
        COUNT, channels, -1
    )
    expected = np.stack([plain[expert] @ row for row, expert in zip(x, experts)])
    expected[experts == NO_EXPERT] = 0
    (stacked.scales if scheme else stacked)[UNCHOSEN * channels :][:channels] = np.nan
    return x, stacked, experts.astype(np.int32), expected


def run(backend, x, stacked, experts):
    packed = backend.pack_experts(stacked, COUNT)
    return jax.jit(backend.grouped_matmul)(x.astype(backend.activation_dtype), packed, experts)


@pytest.mark.parametrize("scheme", [None, *STORED_SCHEMES])
@pytest.mark.parametrize("name", BACKENDS)
def test_each_row_is_multiplied_by_its_own_expert(name, scheme):
    x, stacked, experts, expected = operands(scheme, F32, rows=70, columns=100, channels=45)
    ours = run(BACKENDS[name](F32), x, stacked, experts)
    assert cases.relative_error(ours, expected) < cases.tolerance(F32)
    assert not np.asarray(ours)[experts == NO_EXPERT].any()


@pytest.mark.parametrize("scheme", ["int8_per_channel", "int4_blockwise"])
@pytest.mark.parametrize("name", BACKENDS)
def test_several_tiles_each_way_in_bfloat16(name, scheme):
    x, stacked, experts, expected = operands(scheme, BF16, rows=9, columns=1500, channels=1500)
    ours = run(BACKENDS[name](BF16), x, stacked, experts)
    assert cases.relative_error(ours, expected) < cases.tolerance(BF16)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_batch_of_nothing_but_padding_gives_zeros(name):
    x, stacked, experts, _ = operands(None, F32, rows=8, columns=32, channels=8)
    assert not np.asarray(
        run(BACKENDS[name](F32), x, stacked, np.full_like(experts, NO_EXPERT))
    ).any()


def test_on_cpu_a_row_has_exactly_the_result_of_a_plain_matmul():
    backend = BACKENDS["cpu"](BF16)
    x, stacked, experts, _ = operands("int8_per_channel", BF16, rows=70, columns=100, channels=45)
    alone = jax.jit(backend.matmul)(x, backend.pack(stacked[45:90, :]))
    grouped = run(backend, x, stacked, experts)
    np.testing.assert_array_equal(grouped[experts == 1], alone[experts == 1])


@pytest.mark.parametrize("scheme", [None, *TPU_SCHEMES])
def test_the_tpu_kernel_lowers_to_mosaic(scheme):
    """Lowering checks the kernel's blocks and operations. Only libtpu can go on to compile it."""
    x, stacked, experts, _ = operands(scheme, BF16, rows=64, columns=2048, channels=384)
    backend = TpuBackend(BF16)
    lower = jax.export.export(jax.jit(backend.grouped_matmul), platforms=["tpu"])
    chip = jax.sharding.AbstractDevice("TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        exported = lower(x.astype(BF16), backend.pack_experts(stacked, COUNT), experts)
    assert "tpu_custom_call" in exported.mlir_module()


def test_on_tpu_devices_with_whole_experts_each_multiply_their_own_rows():
    x, stacked, experts, expected = operands("int4_blockwise", F32, 70, 100, 45)
    backend = BACKENDS["tpu"](F32)

    def on_one_device(weights):
        return GroupedLinear(weights, local_experts=1)(backend, jnp.asarray(x), experts)[None]

    shards = [backend.pack_experts(stacked[45 * n : 45 * (n + 1), :], 1) for n in range(COUNT)]
    packed = jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)
    mesh = Mesh(np.array(jax.devices()[:COUNT]), (MESH_AXIS,))
    specs = {"in_specs": P(MESH_AXIS), "out_specs": P(MESH_AXIS), "check_vma": False}
    by_device = np.asarray(jax.jit(jax.shard_map(on_one_device, mesh=mesh, **specs))(packed))
    assert cases.relative_error(by_device.sum(0), expected) < cases.tolerance(F32)
    for device, results in enumerate(by_device):
        assert not results[experts != device].any()


def traced_kernel(dtype, scheme, rows, shape, whole_experts=None, chip="TPU v4"):
    """The parameters of the `pallas_call` on one of 8 chips, for weights [experts, out, in]."""
    count, channels, columns = shape
    backend = TpuBackend(dtype)
    stacked = jax.ShapeDtypeStruct((count * channels, columns), dtype)
    if scheme:
        stacked = abstract_quantized(stacked.shape, STORED_SCHEMES[scheme])
    packed = jax.eval_shape(partial(backend.pack_experts, count=count), stacked)

    def multiply(weights, x, experts):
        return GroupedLinear(weights, whole_experts)(backend, x, experts)

    x, experts = jax.ShapeDtypeStruct((rows, columns), dtype), np.zeros(rows, np.int32)
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(chip, num_cores=1, platform="tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr = jax.make_jaxpr(multiply, axis_env=[(MESH_AXIS, 8)])(packed, x, experts)
    (call,) = [each for each in jaxpr.eqns if each.primitive.name == "pallas_call"]
    return call.params


def buffer_bytes(kernel):
    """Pallas keeps two buffers for each block of an operand or a result, and one for scratch."""
    grid, refs = kernel["grid_mapping"], kernel["jaxpr"].invars
    sizes = [math.prod(ref.aval.shape) * ref.aval.dtype.itemsize for ref in refs]
    return 2 * sum(sizes[grid.slice_block_ops]) + sum(sizes[grid.slice_scratch_ops])


@pytest.mark.parametrize("scheme", [None, *TPU_SCHEMES])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_tpu_kernels_buffers_take_at_most_half_of_the_smallest_vmem(dtype, scheme):
    # Mixtral's two projections on 8 chips, and on one, where the tiles are the largest of all.
    for shape in [(8, 3584, 4096), (8, 4096, 1792), (8, 28672, 4096), (8, 4096, 14336)]:
        assert 1 << 20 < buffer_bytes(traced_kernel(dtype, scheme, 1024, shape)) <= 8 << 20


@pytest.mark.parametrize(("chip", "mebibytes"), [("TPU v4", 16), ("TPU v5 lite", 64)])
def test_the_tpu_kernel_sets_its_vmem_limit(chip, mebibytes):
    kernel = traced_kernel(F32, None, 1024, (8, 3584, 4096), chip=chip)
    assert kernel["compiler_params"].vmem_limit_bytes == mebibytes << 20


def test_a_row_tile_is_sized_for_the_experts_of_all_devices():
    """2,048 rows are 16 for each of 128 experts, though this chip has only 16 of those."""
    kernel = traced_kernel(BF16, "int4_blockwise", 2048, (16, 1536, 2048), whole_experts=16)
    x, *_ = kernel["jaxpr"].invars[kernel["grid_mapping"].slice_block_ops]
    assert x.aval.shape[0] == 2 * 16
