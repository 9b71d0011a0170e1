"""The Pallas kernels' results, in Pallas's TPU interpreter. tests/analysis compiles them."""

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.runtime.loop import EngineLoop
from tests import checkpoints as ck
from tests.kernels import cases, interpreting

pytestmark = pytest.mark.slow
F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")


def strict(cores=1):
    """Fresh memory is NaN, a DMA lands only when it is waited for, and a stray index raises."""
    return pltpu.InterpretParams(
        uninitialized_memory="nan",
        dma_execution_mode="on_wait",
        detect_races=True,
        num_cores_or_threads=cores,
    )


@pytest.fixture
def races(monkeypatch):
    """For each kernel that has run, whether it had a race. JAX keeps only the last one's."""
    found, clear = [], interpret_pallas_call._clear_shared_memory

    def record_and_clear(*arguments):
        found.append(interpret_pallas_call.races.races_found)
        return clear(*arguments)

    monkeypatch.setattr(interpret_pallas_call, "_clear_shared_memory", record_and_clear)
    return found


class LongPages(TpuBackend):
    def page_size(self, sequences, length):
        return 256


def assert_matches_portable(case, backend):
    assert (
        cases.relative_error(case.run(backend), case.run(PortableBackend(case.dtype)))
        < case.tolerance
    )


@settings(max_examples=8)
@given(
    cases.ragged(
        edges=(0, 1, 31, 32, 127, 128, 129), head_dims=(64, 128, 16, 80), dtypes=cases.TPU_DTYPES
    ),
    st.sampled_from([1, 2]),
)
@example(cases.WINDOWED, 1)
@example(cases.CAPPED, 2)
def test_attention_matches_portable(races, case, cores):
    assert_matches_portable(case, TpuBackend(case.dtype, strict(cores)))
    assert races and not any(races)


@pytest.mark.parametrize(
    ("case", "cores"),
    [
        (cases.Ragged([127, 0, 511, 1100], [1, 0, 2, 20], 4, 1, 128, F32, False, 0), 1),
        (cases.Ragged([300, 100], [1, 131], 4, 4, 64, BF16, False, 0, window=77), 2),
        (cases.Ragged([130, 5, 900], [1, 20, 9], 2, 2, 256, F32, True, 0, window=800), 2),
        (cases.Ragged(list(range(9, 20)), [1] * 9 + [2, 3], 2, 1, 128, BF16, True, 0), 1),
    ],
    ids=[
        "several blocks",
        "four heads to a panel",
        "heads of 256",
        "a group of single-token patches",
    ],
)
def test_attention_at_the_edges_of_its_tiles(races, case, cores):
    assert_matches_portable(case, TpuBackend(case.dtype, strict(cores)))
    assert races and not any(races)


def test_pages_of_several_strips():
    case = cases.Ragged([130, 400], [1, 140], 2, 1, 128, F32, True, 0)
    assert_matches_portable(case, LongPages(F32, strict()))


def test_a_race_would_be_seen(races):
    def both_cores_write(out):
        out[...] = jax.numpy.zeros(out.shape)

    def run():
        shape = jax.ShapeDtypeStruct((8, 128), F32)
        parallel = pltpu.CompilerParams(dimension_semantics=("parallel",))
        return pl.pallas_call(
            both_cores_write, shape, grid=(2,), compiler_params=parallel, interpret=strict(2)
        )()

    jax.block_until_ready(run())
    assert any(races)


def test_pages_grow_until_the_table_fits_in_scalar_memory():
    backend = TpuBackend(BF16)
    assert (backend.page_size(256, 2048), backend.page_size(256, 131072)) == (128, 512)


@pytest.fixture(scope="module")
def loader(tiny):
    return ModelLoader.open(ck.small_config(tiny, max_batch_tokens=64, max_cache_length=256))


@pytest.fixture(scope="module")
def runner(loader):
    """A runner with the unmodified TpuBackend, so that a step is one program."""
    return interpreting.load(loader, TpuBackend)


def test_a_whole_model_generates_the_same_tokens(tiny, loader, runner):
    loop = EngineLoop(runner, loader.tokenizer())
    prompts = [ck.random_ids(5), ck.random_ids(125)]
    for prompt, tokens in zip(prompts, ck.run_on(loop, prompts, ck.greedy(6))):
        assert tokens == ck.oracle_greedy(tiny, prompt, 6)


def test_the_jetstream_engine_generates_the_same_tokens(tiny, loader, runner):
    from jetllama.engine.jetstream_engine import JetStreamEngine

    engine = JetStreamEngine(runner, loader.tokenizer())
    params, prompt = engine.load_params(), ck.random_ids(126)
    prefix = engine.prefill(params=params, padded_tokens=np.array(prompt), true_length=len(prompt))
    state, tokens = engine.insert(prefix, engine.init_decode_state(), 1), []
    for _ in range(5):
        state, result = engine.generate(params, state)
        tokens.append(result.convert_to_numpy().get_result_at_slot(1).tokens.item())
    assert tokens == ck.oracle_greedy(tiny, prompt, 5)
