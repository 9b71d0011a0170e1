"""Odd clients, against a server whose files and memory are capped. A healthy stream runs throughout."""

import contextlib
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests.processes import eventually, serving
from tests.server.grpc.calls import call, code_of, tokens_of

pytestmark = pytest.mark.slow
CAPPED = """
import resource, sys
from jetllama.cli.main import main
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
main(["serve", *sys.argv[1:]])
"""
TIMEOUT = 3
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(endless):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))  # For our own sockets.
    flags = ["--max_cache_length=8192", f"--client_timeout={TIMEOUT}"]
    with serving(endless, *flags, script=("-c", CAPPED)) as running:
        yield running


@pytest.fixture(autouse=True)
def bystander(server, endless):
    """Streams on both protocols and asks for health, over and over, until the test has ended."""
    expected = ck.oracle_greedy(endless, [0, 5], 20)
    stub = protocol.Stub(grpc.insecure_channel(server.address))
    request = protocol.DecodeRequest(token_content={"token_ids": [5]}, max_tokens=20)
    body = {"prompt": [5], "max_tokens": 20, "stream": True}
    ended = threading.Event()

    def one_round():
        assert tokens_of(stub.decode(request, timeout=60)) == expected
        assert complete(server, body).text.count("data: ") == 21
        assert httpx.get(f"{server.url}/health", timeout=30).status_code == 200

    def keep_on():
        while not ended.wait(0.05):
            one_round()

    one_round()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(keep_on)
        yield
        ended.set()
        running.result()
    one_round()
    others = server.log.split("Serving ")[1].splitlines()[1:]
    assert all(line.startswith("request id=") for line in others), server.log[-3000:]


def complete(server, body):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)


def connect(stack, port, first_bytes=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    with contextlib.suppress(ConnectionError):
        connection.sendall(first_bytes)
    return connection


def until_closed(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while part := connection.recv(1 << 16):
            data += part
    return data


def http_port(server):
    return httpx.URL(server.url).port


def test_a_thousand_silent_connections_and_half_sent_bodies_are_dropped(server):
    grpc_port = int(server.address.rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        silent = [connect(stack, port) for port in (http_port(server), grpc_port) * 1000]
        half = POST + b"Content-Length: 100\r\n\r\n{"
        halves = [connect(stack, http_port(server), half) for _ in range(100)]
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert all(until_closed(each).startswith(b"HTTP/1.1 408") for each in halves)
        said = {until_closed(each)[:12] for each in silent[::2]}
        assert said <= {b"HTTP/1.1 408", b"HTTP/1.1 503", b""} and b"HTTP/1.1 503" in said
        for each in silent[1::2]:
            until_closed(each)
    assert len(tokens_of(call(server, 3))) == 3


def test_a_request_that_trickles_in_gets_no_more_time(server):
    with contextlib.ExitStack() as stack:
        connection = connect(
            stack, http_port(server), b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        connection.sendall(POST + b"X: ")
        with pytest.raises(ConnectionError):
            eventually(lambda: not connection.send(b"x"), 10 * TIMEOUT)


def test_a_connection_that_is_idle_between_requests_is_kept(server):
    with contextlib.ExitStack() as stack:
        idle = connect(
            stack, http_port(server), b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        )
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")
        until_closed(connect(stack, http_port(server)))  # The timeout passes.
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (POST + b"X: " + b"x" * 100_000, 431),
        (POST + b"X: x\r\n" * 12_000 + b"\r\n", 431),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"x" * 60_000 + b"\r\n\r\n", 200),
        (POST + b"Content-Length: 5000000\r\n\r\n", 413),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nnonsense\r\n", 400),
        (b"\x16\x03\x01 TLS\r\n\r\n", 400),
    ],
    ids=["endless header", "many headers", "long header", "long body", "bad chunk", "not HTTP"],
)
def test_what_is_too_long_or_malformed_is_refused_at_once(server, sent, status):
    with contextlib.ExitStack() as stack:
        assert connect(stack, http_port(server), sent).recv(12) == b"HTTP/1.1 %d" % status


def test_unfinished_bodies_cannot_fill_memory(server):
    nearly = POST + b"Content-Length: 4000000\r\n\r\n" + b" " * 3_999_999
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        hoarders = list(
            threads.map(lambda _: connect(stack, http_port(server), nearly), range(100))
        )
        statuses = [until_closed(each)[9:12] for each in hoarders]
    assert statuses.count(b"408") <= (256 << 20) // 3_000_000 and b"503" in statuses


def test_an_offer_to_upgrade_to_http_2_loses_nothing(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": [5]}, headers=headers)
    assert reply.json()["usage"]["completion_tokens"] == 16


def test_a_grpc_call_that_never_sends_its_message_is_ended(server):
    never = threading.Event()
    decode = grpc.insecure_channel(server.address).stream_stream(f"/{protocol.SERVICE}/Decode")
    assert code_of(decode(iter(never.wait, True))) == "DEADLINE_EXCEEDED"
    never.set()
    assert code_of(decode(iter([]))) == "INVALID_ARGUMENT"


def test_a_reply_that_would_be_huge_is_refused(server):
    body = {"prompt": [5] * 4000, "n": 64, "echo": True, "logprobs": 20}
    for stream in (False, True):
        reply = complete(server, body | {"stream": stream})
        assert reply.status_code == 400 and "the limit is 2097152" in reply.text
    reply = httpx.post(f"{server.url}/detokenize", json={"tokens": [5] * 690_000}, timeout=60)
    assert reply.status_code == 400 and "the limit is 131072" in reply.text


def test_a_large_reply_is_whole_and_one_that_is_never_read_is_dropped(server):
    body = {"prompt": [5] * 1000, "n": 24, "echo": True, "logprobs": 20, "max_tokens": 1}
    choices = complete(server, body).json()["choices"]
    assert [len(each["logprobs"]["top_logprobs"]) for each in choices] == [1001] * 24

    def timeouts():
        lines = httpx.get(f"{server.url}/metrics").text.splitlines()
        return [line for line in lines if 'dropped_total{reason="timeout"}' in line]

    before, data = timeouts(), json.dumps(body).encode()
    with contextlib.ExitStack() as stack:
        head = POST + b"Content-Length: %d\r\n\r\n" % len(data)
        connection = connect(stack, http_port(server), head + data)
        eventually(lambda: not threading.Event().wait(1) and timeouts() != before, 120)
        assert not until_closed(connection).endswith(b"}")


@pytest.mark.parametrize(
    ("regex", "words"),
    [
        (".?" * 30_000, "the limit is 4096"),
        ("[ab]{20}" + ".?" * 30_000, "the limit is 4096"),
        (r"\w?" * 4000, "too complex"),
    ],
    ids=["at the start", "in mid-answer", "under the limit"],
)
def test_costly_grammars_are_refused_and_others_still_work(server, regex, words):
    costly = [{"prompt": [5], "regex": regex + "x" * number} for number in range(3)]
    with ThreadPoolExecutor() as threads:
        replies = threads.map(lambda body: complete(server, body), costly)
        reply = complete(server, {"prompt": [5], "regex": "yes|no"})
        assert reply.json()["choices"][0]["text"] in ("yes", "no")
        for reply in replies:
            error = reply.json()["error"]
            assert (reply.status_code, error["param"]) == (400, "regex") and words in error[
                "message"
            ]


def test_grammars_work_after_their_worker_is_killed(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (worker,) = [each for each in children if "trial_worker" in " ".join(each.cmdline())]
    worker.kill()
    eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert complete(server, {"prompt": [5], "regex": "new"}).json()["choices"][0]["text"] == "new"


def test_a_stray_line_after_a_body_spoils_neither_that_reply_nor_the_next(server):
    data = json.dumps({"prompt": [5], "max_tokens": 2}).encode()
    request = POST + b"Content-Length: %d\r\n\r\n%b\r\n" % (len(data), data)
    last = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with contextlib.ExitStack() as stack:
        replies = until_closed(connect(stack, http_port(server), request * 2 + last))
    assert replies.count(b"HTTP/1.1 200") == replies.count(b"HTTP/1.1 ") == 3


@pytest.mark.parametrize(
    "extra",
    [
        {"stop": "", "max_tokens": 6.0, "priority": 0, "cache_prompt": True},
        {"stop": [""], "best_of": 2, "n": 2},
        {"guided_regex": "a\x04b"},
        {"guided_json": {"oneOf": [{"type": "integer"}, {"type": "string"}]}},
    ],
)
def test_odd_fields_disturb_nobody(server, extra):
    reply = complete(server, {"prompt": [5], "max_tokens": 6} | extra)
    assert reply.status_code == 200, reply.text


def test_malformed_protobuf_disturbs_nobody(server):
    decode = grpc.insecure_channel(server.address).unary_stream(f"/{protocol.SERVICE}/Decode")
    assert code_of(decode(b"\xff\xff\xff")) == "INVALID_ARGUMENT"
