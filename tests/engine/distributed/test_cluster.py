"""Several processes on loopback: one model on two hosts, and prefill apart from decode."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests import checkpoints as ck
from tests.engine.distributed.two_hosts import two_hosts, with_devices
from tests.processes import (
    assert_refused,
    decode,
    jetllama,
    serving,
)
from tests.server.grpc.calls import call, code_of

pytestmark = pytest.mark.slow


def assert_oracles_tokens(server, folder):
    prompts = [[0, *ck.random_ids(5 + 11 * seed, seed)] for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda prompt: decode(server.stub(), prompt, 20)[0], prompts))
    assert answers == [ck.oracle_greedy(folder, prompt, 20) for prompt in prompts]


def test_each_host_keeps_its_own_shards_of_an_evicted_prefix(endless):
    prompts = [[0, *ck.random_ids(3000, seed)] for seed in range(4)]
    flags = [
        "--cache_tokens=8192",
        "--kv_offloading_size=0.1",
        "--max_batch_tokens=256",
        "--batch_size=1",
    ]
    with two_hosts(endless, both=flags) as (leader, _):
        leader.wait()
        first, again = ([decode(leader.stub(), each, 8)[0] for each in prompts] for _ in range(2))
        assert first == again
        assert leader.metric("jetllama_pages_restored_total") > 500
        assert leader.metric("jetllama_prefix_hit_tokens_total") == 4 * 2992


def test_two_hosts_give_one_hosts_tokens_and_drain_together(endless, tmp_path):
    with two_hosts(endless, dump=tmp_path) as (leader, follower), ThreadPoolExecutor() as threads:
        leader.wait()
        programs = [{p.read_text() for p in tmp_path.glob(f"{i}/*forward*")} for i in (0, 1)]
        assert programs[0] and not programs[0] ^ programs[1], "the hosts' programs differ"
        cancelled = [call(leader, timeout=300) for _ in range(3)]
        others = threads.submit(assert_oracles_tokens, leader, endless)
        for each in cancelled:
            for _ in range(10):
                next(each)
            each.cancel()
        others.result()
        llm = ck.small_llm(endless)
        for options in (
            {"num_beams": 3},
            {"regex": "[a-z]{40}"},
            {"repetition_penalty": 1.5, "max_tokens": 200},
        ):
            body = {"temperature": 0, "max_tokens": 12, **options}
            reply = httpx.post(
                f"{leader.url}/v1/completions", json={"prompt": "Why?", **body}, timeout=120
            )
            assert (
                reply.json()["choices"][0]["text"]
                == llm.generate("Why?", ck.SamplingParams(**body))[0].text
            )
        assert (
            len(decode(leader.stub(), [5], 600)[0]) == 600
        )  # Long enough that old steps are deleted.
        assert "on 4 device(s)" in follower.log
        leader.process.terminate()
        assert (leader.process.wait(60), follower.process.wait(60)) == (0, 0), (
            leader.log + follower.log
        )


@pytest.mark.parametrize(("victim", "busy"), [(0, True), (1, True), (1, False)])
def test_when_a_host_dies_clients_get_an_error_and_the_other_exits(endless, victim, busy):
    with two_hosts(endless) as hosts:
        hosts[0].wait()
        if busy:
            replies = call(hosts[0], timeout=60)
            next(replies)
        hosts[victim].process.kill()
        if busy:
            assert code_of(replies) in ("UNAVAILABLE", "INTERNAL")
        assert hosts[1 - victim].process.wait(60) != 0


@pytest.mark.parametrize(
    "words", ["--quantize_kv_cache is False on process 0 but True", "checksum"]
)
def test_hosts_that_differ_are_refused_at_the_start(tiny, tmp_path, words):
    other = ck.write_tiny(tmp_path, initializer_range=0.2)
    with two_hosts(
        tiny, f"--checkpoint_path={other}" if words == "checksum" else "--quantize_kv_cache"
    ) as hosts:
        for host in hosts:
            assert host.process.wait(120) == 2, host.log
            assert words in host.log
    assert_refused(jetllama("serve", "--num_processes=2"), "--coordinator_address")


def test_prefill_on_devices_of_its_own_gives_the_interleaved_tokens(endless):
    flags = ["--orchestrator=jetstream", "--prefill_devices=1", "--generate_devices=2"]
    with serving(endless, *flags, env=with_devices(3)) as server:
        assert_oracles_tokens(server, endless)
        assert "on 1 device(s)" in server.log and "on 2 device(s)" in server.log
    assert_refused(
        jetllama("serve", f"--checkpoint_path={endless}", "--port=0", *flags, env=with_devices(2)),
        "add up",
    )


def test_the_store_holds_no_token_and_a_step_from_anyone_else_is_refused(endless, tmp_path):
    """The follower's own client of the store stands in for a stranger's, who could do the same."""
    prompt = list(range(200, 220))
    for kind in ("forged", "replayed"):
        folder = tmp_path / kind
        folder.mkdir()
        script = ["-m", "tests.engine.distributed.meddling_host", folder]
        with two_hosts(endless, follower_script=script) as (leader, follower):
            assert len(decode(leader.wait().stub(), prompt, 3)[0]) == 3
            (folder / kind).touch()
            assert follower.process.wait(60) != 0
            assert "did not come from process 0, and was refused" in follower.log
        steps = [path.read_bytes() for path in folder.glob("step-*")]
        assert len(steps) >= 3
        assert not any(
            array("i", prompt[:3]).tobytes() in step or b"Forward" in step for step in steps
        )


def test_a_kernel_that_fails_on_one_host_is_replaced_on_both(endless):
    script = ("-m", "tests.engine.self_test.stand_in")
    with two_hosts(endless, script=script, both=["--max_batch_tokens=8"]) as (leader, follower):
        leader.wait()
        for host in (leader, follower):
            (line,) = (line for line in host.log.splitlines() if "failed its test" in line)
            assert "attention kernel" in line and "on process 1" in line
        assert decode(leader.stub(), [0, 5, 6], 8)[0] == ck.oracle_greedy(endless, [0, 5, 6], 8)
