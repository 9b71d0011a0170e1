"""What an operator sees of a server, and how its processes end."""

import json
import signal
import socket
import ssl
import time
from collections import Counter

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests.processes import eventually, serving
from tests.server.grpc.calls import call, tokens_of, write_certificate

pytestmark = pytest.mark.slow
KEY = {"authorization": "Bearer sesame"}
DECODE = f"/{protocol.SERVICE}/Decode"
# The real server, but a step fails for the prompt [0, 13], and never ends for [0, 14].
FAULTY = """
import sys, time
from jetllama.cli.main import main
from jetllama.engine.runner import Runner
run = Runner.run
def faulty(self, state, step):
    prompts = [list(span.tokens) for span in step.spans]
    if [0, 13] in prompts:
        raise RuntimeError("device lost")
    if [0, 14] in prompts:
        print("STUCK", flush=True)
        time.sleep(1000)
    return run(self, state, step)
Runner.run = faulty
main(["serve", *sys.argv[1:]])
"""


def faulty_server(folder, *flags):
    flags = ["--max_cache_length=8192", *flags]
    return serving(folder, *flags, script=("-c", FAULTY))


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(
        "log_format: json\nlog_level: debug\napi_key: sesame\nserved_model_name: tiny\n"
        "temperature: 0\ncors_origins: [https://app.example]\ndata_parallel: 2\n"
    )
    with faulty_server(endless, f"--config={config}") as running:
        running.url = running.url.removesuffix('"}')
        yield running


def post(server, call_id=None, **body):
    headers = KEY | ({"x-request-id": call_id} if call_id else {})
    return httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=60)


def decode(server, call_id, ids, max_tokens=3, salt=None):
    metadata = KEY | {"x-request-id": call_id} | ({"x-cache-salt": salt} if salt else {})
    request = protocol.DecodeRequest(token_content={"token_ids": ids}, max_tokens=max_tokens)
    stub = protocol.Stub(grpc.insecure_channel(server.address))
    return stub.decode(request, metadata=list(metadata.items()))


def logged(server, call_id):
    """The one line of a call. Every line must be JSON."""

    def lines():
        entries = map(json.loads, server.log.rpartition("\n")[0].splitlines())
        return [entry for entry in entries if entry.get("id") == call_id]

    (line,) = eventually(lines)
    return line


def counted(server):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", headers=KEY).text)
    samples = [s for each in families for s in each.samples if s.name == "jetllama_requests_total"]
    assert all(sample.labels["model"] == "tiny" for sample in samples)
    counts = Counter()
    for each in samples:
        counts[each.labels["route"], each.labels["outcome"]] += each.value
    return counts


def test_each_outcome_on_each_protocol_is_logged_and_counted_once(server):
    before = counted(server)
    assert (
        post(server, "h-ok", prompt="private words", max_tokens=3).headers["x-request-id"] == "h-ok"
    )
    post(server, "h-refused", prompt="private words", stop=["private" * 99])
    post(server, "h-failed", prompt=[0, 13], stream=True)
    endless = {"prompt": [5], "max_tokens": 8000, "stream": True}
    headers = KEY | {"x-request-id": "h-cancelled"}
    with httpx.stream(
        "POST", f"{server.url}/v1/completions", json=endless, headers=headers
    ) as reply:
        next(reply.iter_lines())

    replies = decode(server, "g-ok", [5, 6])
    assert len(tokens_of(replies)) == 3 and ("x-request-id", "g-ok") in replies.initial_metadata()
    for name, ids in (("g-refused", [10**6]), ("g-failed", [13])):
        with pytest.raises(grpc.RpcError) as caught:
            list(decode(server, name, ids))
        assert ("x-request-id", name) in caught.value.trailing_metadata()
    replies = decode(server, "g-cancelled", [5], 8000)
    next(replies)
    replies.cancel()

    statuses = {
        "ok": (200, "OK"),
        "refused": (400, "INVALID_ARGUMENT"),
        "failed": (200, "INTERNAL"),
        "cancelled": (499, "CANCELLED"),
    }
    for outcome, expected in statuses.items():
        for prefix, route, status in zip("hg", ("/v1/completions", DECODE), expected):
            line = logged(server, f"{prefix}-{outcome}")
            assert (line["route"], line["status"], line["outcome"]) == (route, status, outcome)
            assert counted(server)[route, outcome] == before.get((route, outcome), 0) + 1
    line = logged(server, "g-ok")
    assert (line["prompt_tokens"], line["completion_tokens"]) == (3, 3)
    assert 0 < line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert "private" not in server.log and "sesame" not in server.log


def test_a_clients_text_reaches_no_log_line_or_label(server):
    reply = httpx.get(f"{server.url}/private-path", headers={"x-request-id": 'a b" status=200'})
    fresh = reply.headers["x-request-id"]
    assert fresh.isalnum() and logged(server, fresh)["route"] == "other"
    assert "private" not in server.log + httpx.get(f"{server.url}/metrics").text


def test_the_temperature_flag_is_the_default_over_http(server, endless):
    (greedy,) = ck.small_llm(endless).generate([0, 5], ck.greedy(16))
    assert post(server, prompt=[0, 5]).json()["choices"][0]["text"] == greedy.text
    sampled = post(server, prompt=[0, 5], temperature=5, seed=1)
    assert sampled.json()["choices"][0]["text"] != greedy.text


def test_a_salt_keeps_tenants_apart_on_both_protocols(server):
    prompt = [0, *ck.random_ids(70)]

    def cached(salt):
        usage = post(server, prompt=prompt, max_tokens=1, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 64]
    for salt, expected in (("b", 64), ("c", 0)):
        list(decode(server, f"salt-{salt}", prompt, salt=salt))
        assert logged(server, f"salt-{salt}")["cached_tokens"] == expected
    assert server.metric("jetllama_replicas_live") == 2


@pytest.mark.parametrize(("origin", "allowed"), [("https://app.example", True), ("null", False)])
def test_only_listed_origins_may_call_from_a_browser(server, origin, allowed):
    url = f"{server.url}/v1/completions"
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = httpx.options(url, headers={"origin": origin, **asking})
    refusal = httpx.post(url, headers={"origin": origin})
    assert (preflight.status_code, refusal.status_code) == (200 if allowed else 400, 401)
    for reply in (preflight, refusal):
        assert (reply.headers.get("access-control-allow-origin") == origin) == allowed


def assert_all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(processes) == 2
    eventually(lambda: all(map(gone, processes)))


def test_sigterm_ends_a_server_whose_device_hangs(endless):
    with faulty_server(endless, "--drain_seconds=1") as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        stuck = call(server, ids=[14])
        eventually(lambda: "STUCK" in server.log)
        server.process.terminate()
        assert stuck.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(60) == 1
        assert_all_gone(children)


@pytest.mark.parametrize("victim", ["engine", "frontend"])
def test_neither_process_outlives_the_other_or_keeps_a_port(endless, victim):
    with faulty_server(endless) as server:
        engine = psutil.Process(server.process.pid)
        children = engine.children(recursive=True)
        (engine if victim == "engine" else children[0]).kill()
        assert server.process.wait(60) == (-signal.SIGKILL if victim == "engine" else 1)
        assert_all_gone(children)
        socket.create_server(("127.0.0.1", httpx.URL(server.url).port)).close()


def test_a_signal_to_every_process_counts_once(endless):
    with faulty_server(endless) as server:
        engine = psutil.Process(server.process.pid)
        replies = call(server, 1500)
        first = next(replies)
        for process in (engine, *engine.children(recursive=True)):
            process.terminate()
        assert len(tokens_of([first, *replies])) == 1500
        assert server.process.wait(60) == 0


def test_health_fails_while_the_engine_is_frozen(server):
    def health():
        time.sleep(0.2)
        return httpx.get(f"{server.url}/health").status_code

    server.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: health() == 503)
    finally:
        server.process.send_signal(signal.SIGCONT)
    eventually(lambda: health() == 200)


def test_tls_clients_that_read_slowly_or_close_oddly_do_no_harm(endless, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    write_certificate(cert, key)
    flags = [f"--tls_cert={cert}", f"--tls_key={key}", "--client_timeout=0.5"]
    body = json.dumps({"prompt": [5] * 1000, "n": 24, "echo": True, "logprobs": 20}).encode()
    head = b" HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    context = ssl.create_default_context(cafile=cert)

    def send(request):
        plain = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)
        secured = context.wrap_socket(plain, server_hostname="127.0.0.1")
        secured.sendall(request)
        return secured

    with faulty_server(endless, *flags) as server:
        with send(b"POST /v1/completions" + head % len(body) + body) as steady:
            tail = b""
            while part := steady.recv(1 << 14):  # In all, longer than a reader may pause.
                tail = tail[-8:] + part
                time.sleep(0.008)
        assert tail.endswith(b"}\r\n0\r\n\r\n")
        with send(b"GET /health" + head % 0) as lingering:
            assert lingering.recv(12) == b"HTTP/1.1 200"
            server.process.terminate()
            assert server.process.wait(60) == 0 and "Traceback" not in server.log
