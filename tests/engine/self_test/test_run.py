"""The self-test's choices, on a stand-in for an accelerator's backend that is quick to compile."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jetllama import EngineConfig
from jetllama.engine import program_cache
from jetllama.engine.compile_cache import use_compile_cache
from jetllama.engine.layout import Layout
from jetllama.engine.self_test import run
from jetllama.engine.self_test.discovery import probes_for
from jetllama.engine.self_test.probes import AttentionProbe
from jetllama.kernels.backend import Kernel
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.config import Experts
from jetllama.models.presets import find_preset
from tests.engine.self_test.stand_in import FAULTS, StandIn


def layout_of(model, backend_type, devices=1, **flags):
    layout = Layout.of(EngineConfig(**flags), model, None, jax.devices()[:devices])
    backend = backend_type(layout.backend.dtype)
    return replace(layout, backend=backend, page_size=backend.page_size(1, layout.length))


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "is_ours", lambda *_: True)
    use_compile_cache(str(tmp_path))
    sizes = {"embed": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "vocab": 64}
    model = replace(find_preset("mixtral", "8x7b"), layers=2, experts=Experts(4, 2, 32), **sizes)
    yield layout_of(model, StandIn, batch_size=2, max_batch_tokens=8, max_cache_length=64)
    FAULTS.clear()
    use_compile_cache(None)


def only_at_8_rows(out):
    if len(out) == 8:
        raise ValueError("out of scratch memory")
    return out


@pytest.mark.parametrize(
    "faults",
    [
        {Kernel.ATTENTION: only_at_8_rows},
        {Kernel.ATTENTION: lambda out: out.at[0].mul(1.05)},
        {Kernel.ATTENTION: lambda out: out.at[-1].set(jnp.nan)},
        {Kernel.ATTENTION: jnp.negative, Kernel.CACHE_WRITE: lambda _: 1 / 0},
        {Kernel.GROUPED_MATMUL: lambda out: out + (out == 0)},
    ],
)
def test_just_the_kernels_that_fail_are_replaced_each_with_one_line(layout, caplog, faults):
    FAULTS.update(faults)
    assert run.with_proven_kernels(layout).backend.replaced == tuple(sorted(faults))
    assert caplog.text.count("failed its test") == len(faults)


def test_a_pass_is_remembered_for_its_shapes_and_a_failure_is_not(layout, monkeypatch):
    tested, failures = [], run._failures
    monkeypatch.setattr(run, "_failures", lambda *a: tested.append(a[0].kernels[0]) or failures(*a))

    def start(layout):
        tested.clear()
        return run.with_proven_kernels(layout).backend.replaced, list(tested)

    FAULTS[Kernel.ATTENTION] = jnp.negative
    attention, experts = Kernel.ATTENTION, Kernel.GROUPED_MATMUL
    assert start(layout) == ((attention,), [attention, experts, experts])
    FAULTS.clear()
    assert start(layout) == ((), [attention])
    assert start(layout) == ((), [])
    assert start(replace(layout, int8_cache=True)) == ((), [attention])


def test_the_probes_have_one_devices_shapes_and_every_size_that_is_compiled():
    llama = find_preset("llama-3", "8b")
    layout = layout_of(llama, TpuBackend, devices=8, quantize_type="int4_blockwise")
    attention, *matmuls = probes_for(layout)
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (4, 1, 128)
    assert attention.sizes == tuple(layout.token_buckets)
    in_layers = [probe.weight.shape for probe in matmuls if not probe.precise]
    assert in_layers == [(768, 4096), (4096, 512), (3584, 4096), (4096, 1792)]
    assert len(probes_for(layout_of(llama, TpuBackend, quantize_weights=True))) == 1


def test_each_kind_of_layer_is_probed():
    probes = probes_for(layout_of(find_preset("gemma-3", "4b"), TpuBackend))
    kinds = [(each.window, each.softcap) for each in probes if isinstance(each, AttentionProbe)]
    assert kinds == [(1024, None), (None, None)]


@pytest.mark.slow
def test_the_tpus_sound_kernels_pass_beside_their_plain_forms_over_padded_int8_pages(monkeypatch):
    """In bfloat16, where rounding is worst. A false alarm would cost every user speed."""
    backend = TpuBackend(np.dtype("bfloat16"), pltpu.InterpretParams())
    probe = AttentionProbe(
        heads=4,
        kv_heads=2,
        head_dim=80,
        int8=True,
        window=200,
        softcap=30.0,
        page_size=128,
        max_length=400,
        max_sequences=3,
        sizes=(16,),
    )
    monkeypatch.setattr(run, "TOLERANCE", run.TOLERANCE / 1.5)  # There must be a margin.
    assert run._failures(probe, backend) == {}
