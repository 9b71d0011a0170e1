"""Runs the product's commands as users do."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import grpc
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
SMALL = ["--dtype=float32", "--batch_size=4", "--max_cache_length=256", "--max_batch_tokens=32"]


def jetllama(*arguments, **options):
    command = [sys.executable, "-m", "jetllama", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def assert_refused(done, *words):
    """Status 2, one line that says why, and no traceback."""
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert (done.returncode, done.stdout, len(errors)) == (2, "", 1), done.stderr
    assert "Traceback" not in done.stderr and all(word in errors[0] for word in words), done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def wait(self):
        eventually(lambda: "Serving " in self.log or self.process.poll() is not None, 400)
        assert self.process.poll() is None, self.log
        self.address = re.search(r"gRPC on ([\w.:]+)", self.log)[1]
        self.url = (re.search(r"(?:API|metrics) on (\S+)", self.log) or [None, None])[1]
        return self

    def stub(self):
        """JetStream's own client."""
        from jetstream.core.proto import jetstream_pb2_grpc

        return jetstream_pb2_grpc.OrchestratorStub(grpc.insecure_channel(self.address))

    def metric(self, name):
        with urlopen(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return next(s.value for family in families for s in family.samples if s.name == name)


@contextmanager
def launched(*command, env=None, wrapper=()):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*wrapper, sys.executable, *map(str, command)], stdout=log, stderr=log, env=env
        )
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


@contextmanager
def serving(folder, *flags, env=None, script=(ROOT / "run_server.py",)):
    flags = [f"--checkpoint_path={folder}", "--port=0", "--http_port=0", *SMALL, *flags]
    with launched(*script, *flags, env=env) as server:
        yield server.wait()


def decode(stub, prompt, max_tokens, **fields):
    """Token ids and text, through JetStream's own messages."""
    from jetstream.core.proto.jetstream_pb2 import DecodeRequest

    content = (
        {"text_content": {"text": prompt}}
        if isinstance(prompt, str)
        else {"token_content": {"token_ids": prompt}}
    )
    replies = stub.Decode(DecodeRequest(max_tokens=max_tokens, **content, **fields), timeout=120)
    samples = [reply.stream_content.samples[0] for reply in replies]
    return [token for sample in samples for token in sample.token_ids], "".join(
        s.text for s in samples
    )
