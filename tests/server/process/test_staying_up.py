"""A part that is slow, stopped or stuck holds up nothing else, and is reported or replaced."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fastapi.testclient import TestClient

from jetllama.chat.jinja import ChatTemplate
from jetllama.errors import RequestError
from jetllama.grammar import trials as grammar_trials
from jetllama.grammar.spec import GrammarSpec
from jetllama.runtime import loop
from jetllama.server.dialects.responses.responses import Responses
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.tokenization.tokenizer import ByteTokenizer
from jetllama.util.fair_threads import FairThreadPool
from tests import checkpoints as ck
from tests.processes import assert_refused, eventually, jetllama, serving

HI = [{"role": "user", "content": "Hi"}]
LARGE = {"input": "Hi", "max_output_tokens": 2, "metadata": {str(n): "x" for n in range(20_000)}}


@pytest.fixture(scope="module")
def client(tiny):
    with ck.small_llm(tiny) as llm:
        app = build_app(Service(llm.client, Metrics(None)), "tiny", False)
        with TestClient(app, "http://localhost") as connected:
            yield connected


@pytest.mark.parametrize(
    ("owner", "method", "path", "body"),
    [
        (ChatTemplate, "render", "/v1/chat/completions", {"messages": HI, "max_tokens": 1}),
        (ChatTemplate, "render", "/v1/messages/count_tokens", {"messages": HI, "model": "tiny"}),
        (ChatTemplate, "render", "/tokenize", {"messages": HI}),
        (Responses, "_response", "/v1/responses", LARGE),
        (Responses, "_response", "/v1/responses", LARGE | {"stream": True}),
    ],
)
def test_health_answers_in_the_midst_of_slow_work(client, monkeypatch, owner, method, path, body):
    usual = getattr(owner, method)
    statuses = []

    def ask_first(*arguments, **options):
        statuses.append(threads.submit(client.get, "/health").result(timeout=10).status_code)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, method, ask_first)
    with ThreadPoolExecutor() as threads:
        assert client.post(path, json=body).status_code == 200
    assert set(statuses) == {200}


def test_a_tenants_work_waits_behind_one_of_anothers_and_no_more():
    order = []

    async def main():
        threads = FairThreadPool(1)
        await asyncio.gather(
            *(threads.run(name, lambda name=name: order.append(name)) for name in "aaaab")
        )

    asyncio.run(main())
    assert "".join(order) == "abaaa"


def test_a_template_with_a_syntax_error_is_refused_at_the_start(tiny, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}\n{{ m.content }{% endfor %}"
    )
    done = jetllama("serve", tiny, "--port=0", "--http_port=0", f"--chat_template={path}")
    assert_refused(done, "syntax error at line 2")


def test_a_trial_that_is_killed_is_tried_again_and_a_failure_is_forgotten(monkeypatch):
    trials = grammar_trials.GrammarTrials(ByteTokenizer(256))
    verdicts = iter([False, True, False, False, True])
    monkeypatch.setattr(grammar_trials._Worker, "survives", lambda *_: next(verdicts))
    asyncio.run(trials.check(GrammarSpec(regex="a")))
    for _ in range(2):
        with pytest.raises(RequestError, match="too complex"):
            asyncio.run(trials.check(GrammarSpec(regex="b")))
    trials._failed.expire(trials._failed.timer() + 3600)
    asyncio.run(trials.check(GrammarSpec(regex="b")))


def test_a_grammar_worker_that_hangs_is_replaced(monkeypatch):
    monkeypatch.setattr(grammar_trials, "ANSWERING_SECONDS", 3)
    trials = grammar_trials.GrammarTrials(ByteTokenizer(256))
    stuck = trials.worker()._process
    stuck.send_signal(signal.SIGSTOP)
    asyncio.run(trials.check(GrammarSpec(regex="a")))
    assert stuck.poll() == -signal.SIGKILL


def test_a_replica_that_hangs_is_reported_and_passed_over(tiny, monkeypatch):
    with ck.small_llm(tiny, data_parallel=2) as llm, ThreadPoolExecutor() as threads:
        replicas = llm.client
        stuck, other = replicas.loops
        usual, entered, released = stuck.runner.run, threading.Event(), threading.Event()

        def hang(*arguments):
            entered.set()
            released.wait()
            return usual(*arguments)

        monkeypatch.setattr(stuck.runner, "run", hang)
        prompt = ck.random_ids(40)
        first = threads.submit(llm.generate, prompt, ck.greedy(2))
        try:
            assert entered.wait(60)
            monkeypatch.setattr(loop, "LONGEST_STEP_SECONDS", 0)
            assert (replicas.stats().live_replicas, replicas.stats().stalled_replicas) == (1, 1)
            second = threads.submit(llm.generate, prompt, ck.greedy(2)).result(timeout=120)
        finally:
            monkeypatch.undo()
            released.set()
        assert first.result()[0].token_ids == second[0].token_ids
        assert other.stats().counts["steps"] > 0 == replicas.stats().stalled_replicas


@pytest.mark.slow
def test_sigterm_leaves_no_process_even_if_the_frontend_is_stopped(tiny):
    with serving(tiny, "--drain_seconds=0") as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        try:
            for child in children:
                child.suspend()
            os.kill(server.process.pid, signal.SIGTERM)
            server.process.wait(60)
            eventually(lambda: not any(map(is_there, children)), 20)
        finally:
            for child in filter(is_there, children):
                child.kill()
        socket.create_server(("127.0.0.1", int(server.url.rpartition(":")[2]))).close()


def is_there(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
