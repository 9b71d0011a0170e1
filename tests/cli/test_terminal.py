"""`jetllama chat` on a pseudo-terminal. Its server is a script, which shows what the terminal has sent."""

import json
import os
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pexpect
import pytest

from tests.processes import assert_refused, jetllama, serving

UP, ALT_ENTER, START_OF_LINE = "\x1b[A", "\x1b\r", "\x01"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "scripted"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            running.bodies.append(body)
            if sum(len(each["content"]) for each in body["messages"]) > 150:
                error = {"message": "too long", "code": "context_length_exceeded"}
                return self.reply(400, json.dumps({"error": error}))
            chunk = {"choices": [{"delta": {"content": f"answer {len(running.bodies)}\x1b[2J"}}]}
            return self.reply(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.bodies, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@contextmanager
def terminal(url, home, *flags):
    """Gives a function that types a line, and waits for a pattern and then the next prompt."""
    child = pexpect.spawn(
        sys.executable,
        ["-m", "jetllama", "chat", f"--server={url}", *flags],
        env=os.environ
        | {"XDG_CACHE_HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        timeout=60,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def enter(keys, expected="first token"):
        child.send(keys + "\r")
        child.expect(expected)
        child.expect(">")

    try:
        child.expect(">")
        yield enter
        child.send("/bye\r")
        child.expect(pexpect.EOF)
    finally:
        child.close(force=True)
    assert child.exitstatus == 0


def said(server):
    return [each["content"].removesuffix("\x1b[2J") for each in server.bodies[-1]["messages"]]


def test_each_command(server, tmp_path):
    with terminal(server.url, tmp_path) as enter:
        enter("/help", r"/system TEXT[\s\S]*/exit")
        enter("/retry", "nothing to retry")
        enter("/system Be brief", "is set")
        enter("/set temperature 0.25", "temperature 0.25")
        enter("/set top_p 7", "error: `top_p`")
        enter("/set colour red", "one of temperature")
        enter("/frobnicate now", "unknown command /frobnicate")
        assert not server.bodies
        enter("One", r"answer 1\\x1b\[2J")
        assert server.bodies[0]["temperature"] == 0.25 and "top_p" not in server.bodies[0]
        enter("/usr/bin is what?")
        enter("/retry")
        assert said(server) == ["Be brief", "One", "answer 1", "/usr/bin is what?"]
        enter("/undo", "is forgotten")
        enter("/system", "no system message")
        enter("//help")
        assert said(server) == ["One", "answer 1", "/help"]
        enter("/reset", "is forgotten")
        enter("Two")
        assert said(server) == ["Two"]


def test_editing_several_lines_and_a_history_that_outlasts_the_program(server, tmp_path):
    with terminal(server.url, tmp_path) as enter:
        enter(f"first{ALT_ENTER}second")
        enter("\x1b[200~pasted\nlines\x1b[201~")
        enter(f"world{START_OF_LINE}hello ")
        assert said(server)[::2] == ["first\nsecond", "pasted\nlines", "hello world"]
    assert (tmp_path / "jetllama/chat_history").stat().st_mode & 0o777 == 0o600
    with terminal(server.url, tmp_path) as enter:
        enter("/help", "Leaves")
        enter(UP * 3)
        assert said(server) == ["hello world"]


def test_old_turns_go_when_the_server_says_that_they_do_not_fit(server, tmp_path):
    with terminal(server.url, tmp_path) as enter:
        enter("a" * 100)
        enter("b" * 100, "were dropped")
        enter("c" * 200, "error: too long")
        enter("d")
        assert said(server)[::2] == ["b" * 100, "d"]


@pytest.mark.slow
def test_a_real_server_with_a_key_that_then_stops(endless, tmp_path):
    with serving(endless, "--api_key=sesame") as running:
        address = f"--server={running.url}/v1"
        assert_refused(jetllama("chat", address), "key is missing or wrong")
        assert_refused(jetllama("chat", address, "--quantize_weights"), "no effect with --server")
        flags = ["--api_key=sesame", "--max_tokens=5", "--temperature=0"]
        remote = jetllama("chat", address, *flags, "--prompt=Why?", "--raw")
        local = jetllama(
            "chat", endless, *flags[1:], "--prompt=Why?", "--raw", "--max_cache_length=256"
        )
        assert remote.stdout == local.stdout != ""
        with terminal(running.url, tmp_path, *flags) as enter:
            enter("Why?", r"\[5 tokens.*cut at the length limit")
            running.process.terminate()
            running.process.wait()
            enter("Why?", "is not answering")
