"""JetStream's own client against real server processes, under each orchestrator."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import transformers
from jetstream.core.proto.jetstream_pb2 import HealthCheckRequest

from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests.processes import decode, serving
from tests.server.grpc.calls import call, code_of

pytestmark = pytest.mark.optimized
STOP = 2  # The token that ends an answer, which is not sent.


@pytest.fixture(scope="module", params=["jetllama", "jetstream"])
def server(request, smol):
    flags = [f"--orchestrator={request.param}", "--context_length=200", "--max_queue=40"]
    with serving(smol, *flags, env=os.environ | {"JETLLAMA_NUM_THREADS": "2"}) as running:
        yield running
        running.process.terminate()
        assert running.process.wait(60) == 0, running.log


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


def test_it_is_live_and_on_loopback(server):
    assert server.stub().HealthCheck(HealthCheckRequest()).is_live
    assert server.address.startswith("127.0.0.1:")


def test_text_and_ids_get_exactly_max_tokens_of_the_right_answer(server, smol, tokenizer):
    prompt = "The capital of France is"
    ids = tokenizer(prompt).input_ids
    expected = ck.oracle_greedy(smol, ids, 12)
    assert "Paris" in tokenizer.decode(expected)
    assert decode(server.stub(), prompt, 12) == (expected, tokenizer.decode(expected))
    assert decode(server.stub(), ids, 12) == (expected, "")
    assert decode(server.stub(), ids, 0) == ([], "")


def test_characters_that_span_tokens_arrive_whole(server, tokenizer):
    ids, text = decode(server.stub(), "🦙🦙🦙🦙🦙🦙", 9)
    assert text == tokenizer.decode(ids) == "🦙🦙🦙"


def test_more_requests_than_slots_each_get_the_oracles_tokens(server, smol, tokenizer):
    prompts = [
        f"{n} reasons to read. {question}\nSure" for n in range(3) for question in ck.QUESTIONS[:4]
    ]
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(lambda prompt: decode(server.stub(), prompt, 10)[0], prompts))
    for prompt, answer in zip(prompts, answers):
        whole = answer if len(answer) == 10 else [*answer, STOP]
        assert STOP not in answer
        assert whole == ck.oracle_choices(smol, tokenizer(prompt).input_ids, whole)


@pytest.mark.parametrize(
    ("prompt", "fields", "code", "words"),
    [
        ([5] * 201, {}, "INVALID_ARGUMENT", "201 tokens, and the limit is 200"),
        ([5, 49152], {}, "INVALID_ARGUMENT", "49152"),
        ([-1], {}, "INVALID_ARGUMENT", "-1"),
        ([], {}, "INVALID_ARGUMENT", "empty"),
        ("", {}, "INVALID_ARGUMENT", "empty"),
        ([5], {"max_tokens": -1}, "INVALID_ARGUMENT", "max_tokens"),
        ([5], {"session_cache": "x"}, "UNIMPLEMENTED", "session_cache"),
    ],
)
def test_a_bad_request_is_refused_and_the_server_lives(server, prompt, fields, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        decode(server.stub(), prompt, **{"max_tokens": 4, **fields})
    assert caught.value.code().name == code and words in caught.value.details()
    assert len(decode(server.stub(), [504] * 200, 2)[0]) == 2


def test_what_can_never_be_served_is_an_invalid_argument(server):
    channel = grpc.insecure_channel(server.address)
    raw = channel.unary_stream(f"/{protocol.SERVICE}/Decode")
    assert code_of(raw(b"\xff\xff\xff")) == "INVALID_ARGUMENT"
    assert code_of(call(server, 2, num_samples=64)) == "INVALID_ARGUMENT"
    assert "Traceback" not in server.log
