"""A real server process under what breaks stock JetStream."""

import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests.processes import decode, eventually, serving
from tests.server.grpc.calls import call, code_of, tokens_of, write_certificate

pytestmark = pytest.mark.slow
# The real server, but its steps are slow, and fail for the prompt [0, 13]. A regex that is a
# file's path takes until that file is gone to compile.
FRAGILE = """
import os, sys, time
from jetllama.cli.main import main
from jetllama.engine.runner import Runner
run = Runner.run
def fragile(self, state, step):
    time.sleep(0.01)
    if any(list(span.tokens) == [0, 13] for span in step.spans):
        raise RuntimeError("device lost")
    return run(self, state, step)
Runner.run = fragile
from jetllama.grammar.compiler import Grammars
compile = Grammars.compile
def held(self, params, tenant):
    print("COMPILING", flush=True)
    while os.path.exists(params.regex):
        time.sleep(0.01)
    return compile(self, params, tenant)
Grammars.compile = held
sys.modules["tensorflow"] = sys.modules["torch"] = sys.modules["jetstream"] = None
main(["serve", *sys.argv[1:]])
"""
ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}


def fragile_server(folder):
    flags = ["--max_cache_length=8192", "--max_queue=2"]
    return serving(folder, *flags, script=("-c", FRAGILE))


@pytest.fixture(scope="module")
def server(endless):
    with fragile_server(endless) as running:
        yield running


def post(server, body):
    """Sends a request on a bare socket, and reads nothing."""
    connection, data = (
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)),
        json.dumps(body).encode(),
    )
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
        % (len(data), data)
    )
    return connection


def load(server):
    return 4 * server.metric("jetstream_slots_used_percentage"), server.metric(
        "jetstream_prefill_backlog_size"
    )


def assert_drains(server):
    """Far sooner than the abandoned requests could have finished."""
    steps = server.metric("jetllama_steps_total")
    eventually(lambda: load(server) == (0, 0) and server.metric("jetllama_pages_used") == 0)
    assert server.metric("jetllama_steps_total") - steps < 1000


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"n": 2}, {"n": 2, "stream": True}])
def test_http_clients_that_leave_are_forgotten_running_or_queued(server, extra):
    clients = [post(server, ENDLESS | extra) for _ in range(6 // extra.get("n", 1))]
    eventually(lambda: load(server) == (4, 2))
    for client in clients:
        client.close()
    assert_drains(server)


def test_a_full_queue_refuses_and_cancelled_calls_make_room(server):
    calls = [call(server) for _ in range(6)]
    eventually(lambda: load(server) == (4, 2))
    assert code_of(call(server)) == "RESOURCE_EXHAUSTED"
    refusal = httpx.post(f"{server.url}/v1/completions", json=ENDLESS | {"stream": True})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    for each in calls:
        each.cancel()
    assert_drains(server)


def test_a_deadline_ends_a_request(server):
    assert code_of(call(server, timeout=0.3)) == "DEADLINE_EXCEEDED"
    assert_drains(server)


def test_a_reader_that_never_reads_stalls_nobody(server, endless):
    with post(server, ENDLESS | {"stream": True, "logprobs": 20, "n": 3}) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        assert tokens_of(call(server, 300)) == ck.oracle_greedy(endless, [0, 5], 300)
    assert_drains(server)


def test_a_grammar_that_is_slow_to_compile_stalls_nobody(server, endless, tmp_path):
    (hold := tmp_path / "hold").touch()
    url, before = f"{server.url}/v1/completions", server.log.count("COMPILING")
    with ThreadPoolExecutor() as threads:
        body = {"prompt": [5], "regex": str(hold), "max_tokens": 1}
        guided = threads.submit(httpx.post, url, json=body, timeout=60)
        eventually(lambda: server.log.count("COMPILING") > before)
        assert tokens_of(call(server, 5, timeout=30)) == ck.oracle_greedy(endless, [0, 5], 5)
        assert httpx.post(url, json=ENDLESS | {"max_tokens": 5}, timeout=30).status_code == 200
        assert not guided.done()
        hold.unlink()
        assert guided.result().json()["choices"][0]["text"] == "/"


def test_final_clients_get_samples_and_choose_about_bos(server, endless):
    with_bos, without = (ck.oracle_greedy(endless, ids, 5) for ids in ([0, 5], [5]))
    replies = list(call(server, 5, num_samples=2))
    assert (
        tokens_of(replies, 0)
        == tokens_of(replies, 1)
        == tokens_of(call(server, 5, [0, 5]))
        == with_bos
    )
    assert tokens_of(call(server, 5, has_bos=True)) == without != with_bos
    assert code_of(call(server, lora_adapter_id="x")) == "UNIMPLEMENTED"


@pytest.mark.parametrize("count", [-1, 65])
def test_a_bad_num_samples_is_refused_by_that_name(server, count):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(server, 5, num_samples=count))
    assert caught.value.code().name == "INVALID_ARGUMENT"
    assert caught.value.details().startswith(f"`num_samples` is {count};")


def test_standard_health_and_reflection(server):
    channel = grpc.insecure_channel(server.address)
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    for service in database.get_services():
        assert database.FindFileContainingSymbol(service).service
    assert protocol.SERVICE in database.get_services()


def test_a_failed_step_is_an_internal_error_and_repeated_failure_is_fatal(endless):
    with fragile_server(endless) as server:
        assert code_of(call(server, ids=[13])) == "INTERNAL"
        assert (
            httpx.post(f"{server.url}/v1/completions", json={"prompt": [0, 13]}).status_code == 500
        )
        assert decode(server.stub(), [5], 4)[0] == ck.oracle_greedy(endless, [0, 5], 4)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        for _ in range(3):
            with pytest.raises(openai.APIError, match="step failed"):
                list(client.completions.create(model="m", prompt=[0, 13], stream=True))
        assert server.process.wait(60) == 1


def test_sigterm_refuses_new_work_finishes_the_rest_and_exits_zero(endless):
    with fragile_server(endless) as server, ThreadPoolExecutor() as threads:
        calls = [call(server, 200) for _ in range(4)]
        eventually(lambda: load(server) == (4, 0))
        queued = threads.submit(
            httpx.post,
            f"{server.url}/v1/completions",
            json=ENDLESS | {"max_tokens": 50},
            timeout=60,
        )
        eventually(lambda: load(server) == (4, 1))
        server.process.terminate()
        eventually(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        assert code_of(call(server)) == "UNAVAILABLE"
        assert list(threads.map(lambda each: len(tokens_of(each)), calls)) == [200] * 4
        assert queued.result().json()["usage"]["completion_tokens"] == 50
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_tls_and_the_api_key_guard_both_protocols(tiny, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    write_certificate(cert, key)
    env = {**os.environ, "JETLLAMA_API_KEY": "sesame"}
    with serving(tiny, f"--tls_cert={cert}", f"--tls_key={key}", env=env) as server:
        http = httpx.Client(verify=ssl.create_default_context(cafile=cert))
        stub = protocol.Stub(
            grpc.secure_channel(server.address, grpc.ssl_channel_credentials(cert.read_bytes()))
        )
        request = protocol.DecodeRequest(text_content={"text": "x"}, max_tokens=2)
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            assert http.post(server.url + path, json={}).status_code == 401
        for secret in ("wrong", "sesame"):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=secret, http_client=http)
            replies = stub.decode(request, metadata=[("authorization", f"Bearer {secret}")])
            if secret == "sesame":
                assert client.completions.create(model="m", prompt="x").choices and tokens_of(
                    replies
                )
                continue
            assert code_of(replies) == code_of(stub.decode(request)) == "UNAUTHENTICATED"
            with pytest.raises(openai.AuthenticationError):
                client.models.list()
        assert http.get(f"{server.url}/health").status_code == 200
        assert code_of(call(server)) == "UNAVAILABLE" and "sesame" not in server.log
