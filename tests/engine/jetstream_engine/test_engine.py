import inspect
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jetllama import ConfigError
from tests import checkpoints as ck
from tests.engine.jetstream_engine.orchestrating import answer, create, generate, prefill
from tests.reference import listed

pytestmark = pytest.mark.slow
STOP = 1  # A stop token. Later JetStream versions send even an invalid row's token.


@pytest.fixture(scope="module")
def engine(tiny):
    return create(tiny, max_cache_length=300)


def test_it_is_a_jetstream_engine(engine):
    from jetstream.engine import engine_api

    assert isinstance(engine, engine_api.Engine)


@pytest.mark.parametrize("version", ["0.2.2", "later"])
def test_requests_that_come_and_go_get_their_solo_tokens(tiny, engine, version):
    arrivals = {
        0: (1, 5),
        3: (0, 270),
        4: (3, 33),
        9: (1, 16),
        11: (2, 1),
        14: (3, 64),
    }  # slot, length
    state, current, answers = engine.init_decode_state(), {}, []
    for step in range(26):
        if step in arrivals:
            slot, length = arrivals[step]
            ids = ck.random_ids(length, seed=step)
            result = prefix, first = prefill(engine, ids, sampler=None, request_id=step)
            current[slot] = [] if version == "0.2.2" else [first.convert_to_numpy().data[0, 0]]
            answers.append((ids, current[slot]))
            state = engine.insert(result if version == "0.2.2" else prefix, state, slot=slot)
            engine.free_resource(slot)  # A late call for the slot's previous request.
            for leaf in jax.tree.leaves(result):
                if isinstance(leaf, jax.Array):
                    leaf.delete()
        for slot, (token, valid, length) in enumerate(generate(engine, state)):
            assert valid == (slot in current)
            if valid:
                current[slot].append(token)
                assert length == len(current[slot])
    for ids, tokens in answers:
        assert tokens == ck.oracle_greedy(tiny, ids, len(tokens))


def test_a_full_slot_ends_and_leaves_its_neighbour_alone(tiny, engine):
    long, short = ck.random_ids(297), ck.random_ids(9)
    state = engine.insert(prefill(engine, long), engine.init_decode_state(), 0)
    state = engine.insert(prefill(engine, short), state, 1)
    steps = [generate(engine, state) for _ in range(20)]
    assert [step[0][1] for step in steps] == [1] * 3 + [0] * 17
    assert {step[0][0] for step in steps[3:]} == {STOP}
    assert [step[1][0] for step in steps] == ck.oracle_greedy(tiny, short, 20)


@pytest.mark.parametrize("ids", [[], [5, 999], [5] * 300])
def test_a_prompt_that_cannot_run_ends_at_once_and_raises_nothing(engine, ids):
    result = prefill(engine, np.array(ids, int))
    state = engine.insert(result, engine.init_decode_state(), 0)
    assert generate(engine, state)[0][:2] == tuple(result[1].data[0, :2]) == (STOP, 0)


def test_sampling_options_hold_for_every_request(tiny):
    options = {"padded_tokens": [5, 6], "true_length": 2, "num_samples": 64}
    prefix, _ = create(tiny, sampling={"temperature": 100, "top_k": 2}).prefill(**options)
    assert set(prefix.tokens) == set(np.argsort(ck.oracle_logits(tiny, [5, 6])[-1])[-2:])
    with pytest.raises(ConfigError, match="top_p"):
        create(tiny, sampling={"top_p": 2})
    for top_k in (1.5, 2**31):  # Neither can be packed, and `prefill` must not raise.
        with pytest.raises(ConfigError, match="top_k"):
            create(tiny, sampling={"temperature": 1, "top_k": top_k})


def test_a_sampler_is_refused_rather_than_ignored(engine):
    with pytest.raises(NotImplementedError, match="sampler"):
        prefill(engine, [5], sampler=np.argmax)
    with pytest.raises(NotImplementedError, match="sampler"):
        engine.generate(None, engine.init_decode_state(), sampler=np.argmax)


def test_its_public_signatures_are_those_in_the_reference(engine):
    methods = (engine.create, engine.warm_up)
    assert listed("`JetStreamEngine`") == [
        f"{method.__name__}({', '.join(inspect.signature(method).parameters)})"
        for method in methods
    ]


def test_a_stop_token_that_comes_first_ends_the_slot_on_the_next_step(engine):
    prefix, _ = prefill(engine, [5, 6])
    state = engine.insert(
        prefix.replace(tokens=np.array([STOP], np.int32)), engine.init_decode_state(), 2
    )
    assert generate(engine, state)[2][:2] == (STOP, 0)


def test_one_prefill_can_fill_several_slots(tiny, engine):
    prefix, first = engine.prefill_multisampling(
        padded_tokens=[5, 6, 0], true_length=2, num_samples=2
    )
    state = engine.bulk_insert(prefix, engine.init_decode_state(), slots=[1, 3])
    expected, step = ck.oracle_greedy(tiny, [5, 6], 2), generate(engine, state)
    assert (
        first.convert_to_numpy().get_result_at_slot(0).tokens.ravel().tolist() == expected[:1] * 2
    )
    assert step[1] == step[3] == (expected[1], 1, 2)


STOCK_SERVER = """
import json, os, pathlib, socket, sys, grpc, jax
from jetllama import EngineConfig
from jetllama.engine.jetstream_engine import JetStreamEngine
from jetstream.core import config_lib, server_lib
from jetstream.core.proto import jetstream_pb2 as pb, jetstream_pb2_grpc as rpc

config = EngineConfig(sys.argv[1], dtype="float32", batch_size=2, max_cache_length=128)
engines = config_lib.ServerConfig(
    interleaved_slices=("cpu=1",),
    interleaved_engine_create_fns=(lambda devices: JetStreamEngine.create(config, devices),),
)
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
# It binds every interface, so it is given credentials that admit local callers only.
server = server_lib.run(port, engines, jax.devices(), credentials=grpc.local_server_credentials())
stub = rpc.OrchestratorStub(grpc.secure_channel(f"127.0.0.1:{port}", grpc.local_channel_credentials()))
answers = []
for content in ({"text_content": {"text": sys.argv[2]}}, {"token_content": {"token_ids": [504, 3575]}}):
    replies = stub.Decode(pb.DecodeRequest(max_tokens=12, **content), wait_for_ready=True)
    samples = [reply.stream_content.samples[0] for reply in replies]
    answers.append([[t for s in samples for t in s.token_ids], "".join(s.text for s in samples)])
# Not to stdout, where JetStream's threads log even in the middle of a line.
pathlib.Path(sys.argv[3]).write_text(json.dumps(answers))
os._exit(0)
"""


def test_it_runs_under_jetstreams_unmodified_server(smol, tmp_path):
    import transformers

    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(smol), "The capital of France is"
    answers = tmp_path / "answers.json"
    done = subprocess.run(
        [sys.executable, "-c", STOCK_SERVER, smol, prompt, answers],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert answers.exists(), done.stdout[-2000:] + done.stderr[-2000:]
    to_text, to_tokens = json.loads(answers.read_text())
    expected = ck.oracle_greedy(smol, tokenizer(prompt).input_ids, 12)
    assert to_text == [expected, tokenizer.decode(expected)]
    assert to_tokens == [ck.oracle_greedy(smol, [504, 3575], 12), ""]


def test_the_params_that_are_given_are_the_ones_that_run(tiny, engine, tmp_path, monkeypatch):
    other = ck.write_tiny(tmp_path, initializer_range=0.2)
    params, ids = create(other).load_params(), ck.random_ids(9)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "load_params", lambda: params)
        assert answer(engine, ids, 6) == ck.oracle_greedy(other, ids, 6)
    assert answer(engine, ids, 6) == ck.oracle_greedy(tiny, ids, 6)
    with pytest.raises(ConfigError, match="shapes and types"):
        engine.generate({"weights": 1}, engine.init_decode_state())
