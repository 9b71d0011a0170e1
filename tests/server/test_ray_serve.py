"""Two replicas on a Ray cluster of this test's own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests import checkpoints as ck
from tests.processes import ROOT, eventually, free_port, launched

pytestmark = pytest.mark.slow
CLUSTER = """
import signal, sys, ray
from ray import serve
from jetllama.server.ray_serve import build
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ray.init(address="local", _node_ip_address="127.0.0.1", _temp_dir=sys.argv[3], num_cpus=2, num_gpus=0,
         resources={"TPU": 0}, object_store_memory=100 << 20, include_dashboard=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
serve.run(build({"checkpoint_path": sys.argv[1], "num_replicas": "2", "dtype": "float32", "batch_size": 4,
                 "max_cache_length": 16384, "max_batch_tokens": 32, "drain_seconds": 1,
                 "api_key": ["one", "two"]}))
print("READY", flush=True)
signal.pause()
"""
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Even with usage reports off, Ray asks metadata servers unless it finds a cluster's config."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def cluster(endless, home):
    port = free_port()
    env = os.environ | QUIET | {"HOME": str(home)}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        launched("-c", CLUSTER, endless, port, scratch, env=env) as head,
    ):
        root = psutil.Process(head.process.pid)
        try:
            eventually(lambda: "READY" in head.log or head.process.poll() is not None, 300)
            assert "READY" in head.log, head.log
            yield root, f"http://127.0.0.1:{port}"
        finally:
            for process in root.children(recursive=True) if head.process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def metrics(url):
    """Both replicas', by process id. Ray may shun one for seconds after it last saw it busy."""
    found = {}

    def scrape():
        lines = [line.split() for line in httpx.get(f"{url}/metrics", timeout=60).text.splitlines()]
        values = {line[0]: float(line[1]) for line in lines if len(line) == 2 and line[0] != "#"}
        if "jetllama_process_id" in values:
            found[values["jetllama_process_id"]] = values
        return len(found) == 2

    eventually(scrape, 200)
    return found


def client_of(url, key="one"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def test_both_replicas_take_traffic_and_cancellation_reaches_them(cluster, endless):
    url, client = cluster[1], client_of(cluster[1])
    expected = ck.small_llm(endless).generate("Why?", ck.greedy(30))[0].text

    def ask(_):
        chunks = client.completions.create(
            model="m", prompt="Why?", max_tokens=30, temperature=0, stream=True
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(ask, range(32))) == {expected}
    counts = [each["jetstream_request_success_count_total"] for each in metrics(url).values()]
    assert len(counts) == 2 and min(counts) > 0 and sum(counts) == 32
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="m", prompt="")
    with client.completions.create(
        model="m", prompt="Why?", max_tokens=16000, stream=True
    ) as stream:
        next(stream)
    eventually(lambda: not any(each["jetllama_pages_used"] for each in metrics(url).values()))
    assert (
        sum(each["jetstream_request_success_count_total"] for each in metrics(url).values()) == 32
    )


def test_no_replica_shows_one_key_the_work_of_another(cluster):
    first, second = (client_of(cluster[1], key).responses for key in ("one", "two"))

    def ask(responses):
        return responses.create(model="m", input=ck.QUESTIONS[1] * 2, max_output_tokens=1)

    stored = [ask(first) for _ in range(8)]
    assert any(each.usage.input_tokens_details.cached_tokens for each in stored)
    assert ask(second).usage.input_tokens_details.cached_tokens == 0
    for each in stored:
        with pytest.raises(openai.NotFoundError):
            second.retrieve(each.id)


def test_killing_a_replica_fails_only_its_requests_and_it_is_replaced(cluster):
    (root, url), client = cluster, client_of(cluster[1])
    before = metrics(url)

    def finishes(stream):
        try:
            return [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        except Exception:
            return False

    streams = [
        client.completions.create(model="m", prompt="Why?", max_tokens=4000, stream=True)
        for _ in range(4)
    ]
    victim = next(
        p for p in root.children(recursive=True) if "ServeReplica" in " ".join(p.cmdline())
    )
    loads = {pid: 4 * each["jetstream_slots_used_percentage"] for pid, each in metrics(url).items()}
    lost = loads[victim.pid]
    victim.kill()
    assert sum(loads.values()) == 4 and sum(map(finishes, streams)) == 4 - lost
    assert (
        client.completions.create(model="m", prompt="Why?", max_tokens=3).usage.completion_tokens
        == 3
    )
    eventually(lambda: metrics(url).keys() != before.keys(), 200)


def test_the_example_config_is_valid():
    script = (
        "import sys, yaml; from ray.serve.schema import ServeDeploySchema as S; "
        "from jetllama.server.ray_serve import build; "
        "build(S.model_validate(yaml.safe_load(open(sys.argv[1]))).applications[0].args); "
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, ROOT / "examples/ray_serve.yaml"], check=True)
