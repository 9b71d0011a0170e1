"""Codex and opencode, as npm has them, work against a server with the settings of docs/agents.md.

They are native programs that send telemetry, and the loopback guard cannot see them. So each
server gets a network of its own, with nothing but loopback, and the agents join it there.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import checkpoints as ck
from tests.processes import ROOT, eventually, launched
from tests.server.dialects.scripted import call_text

pytestmark = pytest.mark.slow
MODEL = "ibm-granite/granite-4.0-350m"
AGENTS = Path(sys.prefix) / "agents/node_modules/.bin"
SECRET = "swordfish"
AS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--net", *([] if AS_ROOT else ["--map-root-user"])]
# Brings loopback up (SIOCSIFFLAGS, IFF_UP), and then runs Python with the other arguments.
IN_OWN_NETWORK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


@pytest.fixture(scope="module", autouse=True)
def requirements():
    if not AGENTS.exists():
        pytest.skip("the coding agents are not installed; run `make agents`")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")


@contextmanager
def isolated(*arguments, ready):
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with launched("-c", IN_OWN_NETWORK, *arguments, env=env, wrapper=UNSHARE) as server:
        eventually(lambda: ready in server.log or server.process.poll() is not None, 400)
        assert server.process.poll() is None, server.log
        yield server


def from_the_manual(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[
        1
    ]


class Agent:
    def __init__(self, name, home):
        self.name, self.home, self.work = name, home, home / "work"
        self.work.mkdir()
        (self.work / "note.txt").write_text(f"The password is {SECRET}.\n")
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(from_the_manual("toml"))
        # With nobody to ask, opencode turns these down. Codex's default is a read-only sandbox.
        careful = {"permission": dict.fromkeys(["bash", "edit", "webfetch", "task"], "ask")}
        settings = json.loads(from_the_manual("json")) | careful
        (self.work / "opencode.json").write_text(json.dumps(settings))

    def ask(self, server, prompt, *flags):
        """Its last answer."""
        join = ["nsenter", f"--target={server.process.pid}", "--net"]
        join += [] if AS_ROOT else ["--user", "--preserve-credentials"]
        path = f"PATH={Path(shutil.which('node')).parent}:/usr/bin:/bin"
        empty = ["env", "-i", f"HOME={self.home}", path, "JETLLAMA_API_KEY=dummy"]
        verb = {"codex": ["exec", "--skip-git-repo-check"], "opencode": ["run"]}[self.name]
        done = subprocess.run(
            [*join, *empty, AGENTS / self.name, *verb, *flags, prompt],
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr + server.log
        return done.stdout.strip()


def agent_turns(log):
    """The prompt's and the cached tokens of each long request. None at all may have been refused."""
    requests = re.findall(r"route=/v1/\S+ status=(\d+) outcome=(\w+)(.*)", log)
    assert {outcome for _, outcome, _ in requests} <= {"ok", "cancelled"}, log
    counts = re.findall(r"outcome=ok prompt_tokens=(\d+) cached_tokens=(\d+)", log)
    return [(int(prompt), int(cached)) for prompt, cached in counts if int(prompt) > 4096]


@pytest.fixture(scope="module")
def granite():
    flags = ["--temperature=0", "--quantize_weights"]  # For the same answer each time, and sooner.
    with isolated(
        "-m", "jetllama", "serve", ck.download(MODEL), *flags, ready="Serving "
    ) as server:
        assert "Tool calls are in the hermes format, the chat template's own" in server.log
        yield server


@pytest.mark.optimized
def test_codex_finishes_two_turns_on_trained_weights_and_the_second_reuses_the_first(
    granite, tmp_path
):
    agent = Agent("codex", tmp_path)
    assert agent.ask(granite, "Say hello. Use no tools.")
    assert agent.ask(granite, "Say goodbye. Use no tools.", "resume", "--last")
    (first, _), (_, cached), *_ = agent_turns(granite.log)
    assert cached >= 0.9 * first


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """Granite's tokenizer, template and length, around a tiny model."""
    shape = {"vocab_size": 100352, "hidden_size": 32, "max_position_embeddings": 32768}
    folder = tmp_path_factory.mktemp("weightless")
    return ck.write_tiny(folder, num_attention_heads=2, eos_token_id=None, **shape)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "flags", "call", "again"),
    [
        (
            "codex",
            ["--sandbox=danger-full-access"],
            call_text("exec_command", login=False, cmd="cat note.txt"),
            ["resume", "--last"],
        ),
        ("opencode", [], call_text("read", limit=5, filePath="note.txt"), ["-c"]),
    ],
    ids=["codex", "opencode"],
)
def test_an_agent_runs_a_call_sends_its_result_and_resumes(
    weightless, tmp_path, name, flags, call, again
):
    answers = json.dumps([call, "I have read it.", "Goodbye."])
    script = ["-m", "tests.server.dialects.scripted", weightless, ck.download(MODEL), answers]
    with isolated(*script, ready="Uvicorn running") as server:
        agent = Agent(name, tmp_path)
        assert agent.ask(server, "Read note.txt.", *flags) == "I have read it."
        assert agent.ask(server, "Say goodbye.", *flags, *again) == "Goodbye."
        (first, _), (_, after_call), (_, after_resuming) = agent_turns(server.log)
        assert min(after_call, after_resuming) >= 0.9 * first
        assert re.search(f"Prompt: .*<tool_response>.*{SECRET}.*</tool_response>", server.log)
