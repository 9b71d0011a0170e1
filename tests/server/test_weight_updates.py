"""A server takes new weights while it answers, on every host."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from jetllama import ConfigError
from jetllama.errors import ForbiddenError
from jetllama.server.tenants import Permission, Tenants, unnamed_keys
from jetllama.server.weight_updates import check_weights_dir
from tests import checkpoints as ck
from tests.engine.distributed.two_hosts import two_hosts
from tests.runtime.test_lifecycle import PROMPT, retrained

KEYS = "user: u\ntrainer: {key: t, permissions: [weights]}\n"


@pytest.mark.parametrize("keys", [[], ["sole"]])
def test_only_a_key_that_is_marked_may_do_it(keys, tmp_path):
    tenants = Tenants(unnamed_keys(keys))
    with pytest.raises(ForbiddenError):
        tenants.authenticate("sole").require(Permission.WEIGHTS)
    with pytest.raises(ConfigError, match="needs a key with the `weights` permission"):
        check_weights_dir(str(tmp_path), tenants)


@pytest.mark.slow
def test_two_hosts_change_together_and_no_request_fails(tiny, tmp_path):
    newer = retrained(tiny, tmp_path / "root/newer")
    ck.edited_copy(newer, tmp_path / "root/other", rms_norm_eps=0.1)
    (tmp_path / "keys").write_text(KEYS)
    flags = [f"--weights_dir={tmp_path}/root", f"--api_keys_file={tmp_path}/keys"]
    expected = {
        f"weights-{n}": ck.oracle_greedy(each, PROMPT, 12) for n, each in enumerate([tiny, newer])
    }

    def post(route, key, **body):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"{leader.url}/v1/{route}", json=body, headers=headers, timeout=120)

    def ask():
        options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = post("completions", "u", prompt=PROMPT, **options).raise_for_status()
        fingerprint = reply.json()["system_fingerprint"]
        assert reply.json()["choices"][0]["token_ids"] == expected[fingerprint]
        assert fingerprint == f"weights-{reply.headers['x-weight-version']}"
        return fingerprint

    with two_hosts(tiny, leader=flags) as (leader, follower), ThreadPoolExecutor() as threads:
        leader.wait()
        for key, path, status in (("u", "newer", 403), ("t", str(tiny), 400), ("t", "other", 400)):
            assert post("update_weights", key, path=path).status_code == status
            assert ask() == "weights-0"
        update = threads.submit(post, "update_weights", "t", path="newer")
        while not update.done():
            ask()
        assert update.result().json() == {"weight_version": 1}
        assert ask() == "weights-1" and leader.metric("jetllama_weight_version") == 1
        leader.process.terminate()
        assert leader.process.wait(60) == follower.process.wait(60) == 0
