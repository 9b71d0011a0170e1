import jax
import numpy as np
import pytest

from jetllama import ConfigError
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests.engine.jetstream_engine.orchestrating import answer, create

INT8 = {"quantize_weights": True, "quantize_kv_cache": True}


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 4, 8])
def test_greedy_tokens_are_the_same_on_any_number_of_devices(tiny, devices):
    ids = ck.random_ids(40)
    assert answer(create(tiny, tensor_parallel=devices), ids, 24) == ck.oracle_greedy(tiny, ids, 24)


@pytest.mark.parametrize("devices", [1, 3])
def test_real_greedy_tokens_are_the_same_on_one_and_three_devices(smol, devices):
    engine = create(smol, tensor_parallel=devices)
    ids = engine.tokenizer.encode(f"{ck.QUESTIONS[1]}\n\n")  # Or it stops at once.
    tokens = answer(engine, ids, 24)
    assert tokens == ck.oracle_choices(smol, ids, tokens)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "counts"), [("tiny", [2, 4, 8]), pytest.param("smol", [3], marks=pytest.mark.slow)]
)
def test_int8_logits_barely_depend_on_the_number_of_devices(request, model, counts, dtype):
    folder = request.getfixturevalue(model)
    ids = ModelLoader.open(ck.small_config(folder)).tokenizer().encode(" ".join(ck.QUESTIONS))[:96]
    single = ck.our_logits(folder, ids, dtype=dtype, **INT8)
    for count in counts:
        assert (
            ck.mean_kl(
                single, ck.our_logits(folder, ids, dtype=dtype, tensor_parallel=count, **INT8)
            )
            < 5e-3
        )


def test_each_device_holds_only_its_share(tiny):
    loader = ModelLoader.open(ck.small_config(tiny, tensor_parallel=None))
    runner = loader.load(loader.layout())
    held = np.zeros(8)
    for leaf in jax.tree.leaves(runner.model):
        for shard in leaf.addressable_shards:
            held[shard.device.id] += shard.data.nbytes
    assert (held == runner.layout.weight_bytes).all()
    assert runner.new_state().kv_cache[0].values.addressable_shards[0].data.shape[1] == 1


def test_a_count_that_cannot_work_is_refused_with_those_that_can(tiny):
    with pytest.raises(ConfigError, match="use one of 1, 2, 4, 8"):
        ck.small_llm(tiny, tensor_parallel=3)
