"""Adapters over HTTP and gRPC, on one host and on two."""

import json
import os
import shutil
import subprocess
import sys

import grpc
import httpx
import openai
import pytest

from jetllama.server.allowed_folders import folder_under
from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests import lora_files
from tests.engine.distributed.two_hosts import two_hosts
from tests.processes import SMALL, assert_refused, jetllama, serving

pytestmark = pytest.mark.slow
KEY = "sesame"
AUTHORIZED = [("authorization", f"Bearer {KEY}")]
PROMPT = [0, *ck.random_ids(20)]


@pytest.fixture(scope="module")
def shelf(adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("shelf")
    shutil.copytree(adapters["patterns"], root / "new")
    (root / "escape").symlink_to(adapters["all"])
    (root / "empty").mkdir()
    return root


@pytest.fixture(scope="module")
def server(endless, adapters, shelf):
    flags = [f"--lora={name}={adapters[name]}" for name in ("all", "qv")]
    flags += [
        f"--lora_dir={shelf}",
        "--max_loras=2",
        f"--api_key={KEY}",
        "--served_model_name=base",
    ]
    with serving(endless, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def complete(client, model, count=8, **options):
    extra = {"ignore_eos": True, "return_token_ids": True}
    return client.completions.create(
        model=model, prompt=PROMPT, max_tokens=count, temperature=0, extra_body=extra, **options
    )


def decode(server, name):
    request = protocol.DecodeRequest(
        token_content={"token_ids": PROMPT}, max_tokens=6, lora_adapter_id=name
    )
    stub = protocol.Stub(grpc.insecure_channel(server.address))
    replies = stub.decode(request, metadata=AUTHORIZED)
    return [token for reply in replies for token in reply.stream_content.samples[0].token_ids]


def manage(server, method, metadata=AUTHORIZED, **fields):
    request, response = protocol.adapter_call(method)
    call = grpc.insecure_channel(server.address).unary_unary(
        f"/v1/{method}", request.SerializeToString, response.FromString
    )
    return call(request(**fields), metadata=metadata)


def post(server, route, headers=AUTHORIZED, **body):
    return httpx.post(f"{server.url}{route}", json=body, headers=headers)


def test_a_request_picks_its_adapter_by_name(tiny, adapters, server, client):
    models = [(model.id, getattr(model, "parent", None)) for model in client.models.list()]
    assert models == [("base", None), ("all", "base"), ("qv", "base")]
    assert client.models.retrieve("qv").id == "qv"
    for name in ("base", "all", "qv"):
        reply = complete(client, name)
        tokens = reply.choices[0].token_ids
        assert reply.model == name
        assert tokens == lora_files.choices(tiny, adapters.get(name), PROMPT, tokens)
        assert decode(server, "" if name == "base" else name) == tokens[:6]
    assert client.responses.create(model="qv", input="Hi", max_output_tokens=16).model == "qv"
    hi = [{"role": "user", "content": "Hi"}]
    assert (
        post(server, "/v1/messages", model="qv", messages=hi, max_tokens=2).json()["model"] == "qv"
    )
    assert post(server, "/tokenize", model="qv", prompt="Hi").status_code == 200
    assert (
        'max_lora="2",running_lora_adapters="all,qv"'
        in httpx.get(f"{server.url}/metrics", headers={"authorization": f"Bearer {KEY}"}).text
    )


def test_an_unknown_name_is_an_error(server, client):
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="`model` 'new' is not served") as caught:
            complete(client, "new", stream=stream)
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(grpc.RpcError, match="`lora_adapter_id` 'new'") as caught:
        decode(server, "new")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert post(server, "/tokenize", model="new", prompt="Hi").status_code == 404


def test_loading_and_unloading_leaves_a_running_request_alone(
    tiny, adapters, shelf, server, client
):
    loaded = post(server, "/v1/load_lora_adapter", lora_name="x", lora_path=str(shelf / "new"))
    assert loaded.status_code == 200
    stream = complete(client, "x", 200, stream=True)
    tokens = next(stream).choices[0].token_ids
    assert post(server, "/v1/unload_lora_adapter", lora_name="x").status_code == 200
    assert post(server, "/v1/unload_lora_adapter", lora_name="x").status_code == 404
    tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert tokens == lora_files.choices(tiny, adapters["patterns"], PROMPT, tokens)

    def status():
        infos = manage(server, "models").adapter_infos
        return {info.adapter_id: (info.status, info.loading_cost) for info in infos}.get("x")

    assert manage(server, "load_lora_adapter", adapter_id="x", adapter_path="new").success
    assert status() == ("loaded_cpu", 1)
    assert decode(server, "x") == tokens[:6] and status() == ("loaded_hbm", 0)
    assert manage(server, "unload_lora_adapter", adapter_id="x").success and status() is None
    assert "`adapter_id` 'x'" in manage(server, "unload_lora_adapter", adapter_id="x").error_message


def test_loading_is_behind_the_key_and_only_from_the_folder(adapters, shelf, server):
    for route in ("load", "unload"):
        assert post(server, f"/v1/{route}_lora_adapter", headers=[]).status_code == 401
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            manage(server, f"{route}_lora_adapter", metadata=[], adapter_id="all")
    outside = os.path.relpath(adapters["all"], shelf)
    for name, path, words in (
        *(("y", path, "not a folder under") for path in (outside, "escape", "org/name", "a\0")),
        ("y", str(adapters["all"]), "not a folder under"),
        ("y", "empty", "has no adapter_config.json"),
        ("base", "new", "name of the base model"),
        ("qv", "new", "already loaded"),
        ("a\nb", "new", "printable"),
    ):
        reply = post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=path)
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]
        reply = manage(server, "load_lora_adapter", adapter_id=name, adapter_path=path)
        assert not reply.success and words in reply.error_message


def test_a_bucket_path_stays_under_its_folder():
    for path in ("a/b", "gs://bucket/top/a/b/"):
        assert folder_under("gs://bucket/top/", path) == "gs://bucket/top/a/b"
    for path in ("../a", "gs://bucket/topmost/a", "gs://other/a", "/etc", "a::b"):
        assert folder_under("gs://bucket/top", path) is None


def test_jetstreams_own_adapter_client_works(tiny, shelf, last_jetstream):
    with serving(tiny, f"--lora_dir={shelf}") as server:

        def run(api):
            host, port = server.address.split(":")
            command = [sys.executable, "-m", "jetstream.tools.multi_adapter_service_client"]
            command += [f"--server={host}", f"--port={port}", f"--test_api_name={api}"]
            command += ["--lora_adapter_id=x", f"--lora_adapter_path={shelf / 'new'}"]
            return subprocess.check_output(command, env=last_jetstream, text=True)

        assert "successfully" in run("load_lora_adapter")
        assert "Response: " in run("completions")
        assert "loaded_hbm" in run("models")
        assert "unloaded successfully" in run("unload_lora_adapter")
        assert not manage(server, "models").adapter_infos


def test_the_second_host_is_sent_each_adapter(tiny, endless, adapters):
    flags = [f"--lora={name}={adapters[name]}" for name in ("all", "qv")]
    with two_hosts(endless, both=["--max_loras=1"], leader=flags) as (leader, _):
        leader.wait()
        for name in ("all", "qv", "", "all"):
            tokens = decode(leader, name)
            assert tokens and tokens == lora_files.choices(tiny, adapters.get(name), PROMPT, tokens)


def test_a_batch_and_the_terminal_use_adapters(tiny, adapters, tmp_path):
    flags = [tiny, *SMALL, "--tensor_parallel=1", f"--lora=all={adapters['all']}"]
    body = {"prompt": "Why?", "max_tokens": 6, "temperature": 0}
    lines = [
        {"custom_id": name, "url": "/v1/completions", "body": body | {"model": name}}
        for name in ("all", "other")
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    jetllama("batch", *flags, f"--input={tmp_path}/in", f"--output={tmp_path}/out")
    replies = map(json.loads, (tmp_path / "out").read_text().splitlines())
    replies = {reply["custom_id"]: reply["response"] for reply in replies}
    with ck.small_llm(adapters["all"]) as merged:
        expected = merged.generate("Why?", ck.greedy(6))[0].text
    assert replies["other"]["status_code"] == 404
    assert replies["all"]["body"]["choices"][0]["text"] == expected
    chat = jetllama("chat", *flags, "--raw", "--prompt=Why?", "--max_tokens=6")
    assert chat.stdout.splitlines() == f"{expected}\n".splitlines()
    assert_refused(jetllama("serve", tiny, "--lora_dir=/no/such"), "is not a folder")
