"""A server with three keys, through the real clients."""

import json

import anthropic
import grpc
import httpx
import openai
import pytest

from jetllama.server.grpc import protocol
from tests import checkpoints as ck
from tests import lora_files
from tests.engine.distributed.two_hosts import with_devices
from tests.processes import eventually, serving

pytestmark = pytest.mark.slow
KEYS = {"ada": "sk-ada-0123", "ops": "sk-ops-4567", "key-1": "sk-flag-89"}
KEYS_FILE = """\
ada: sk-ada-0123
ops:
  key: sk-ops-4567
  permissions: [adapters, metrics]
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["one replica", "two replicas"])
def server(endless, tmp_path_factory, request):
    root = tmp_path_factory.mktemp("tenants")
    (root / "keys.yaml").write_text(KEYS_FILE)
    lora_files.write(endless, root / "private")
    flags = [f"--api_keys_file={root / 'keys.yaml'}", f"--api_key={KEYS['key-1']}\n"]
    flags += [f"--lora_dir={root}", "--served_model_name=secret-model", "--log_format=json"]
    flags += [f"--data_parallel={request.param}", "--max_queue=2", "--max_cache_length=8192"]
    with serving(endless, *flags, env=with_devices(request.param)) as running:
        running.url = running.url.rstrip('"},')
        yield running


def client(server, tenant):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEYS[tenant], max_retries=0)


def bearer(tenant):
    return {"authorization": f"Bearer {KEYS[tenant]}"}


def logged(server, request_id):
    lines = eventually(lambda: [line for line in server.log.splitlines() if request_id in line])
    return json.loads(lines[0])


def cached_by_completions(server, tenant, text):
    reply = client(server, tenant).completions.create(
        model="secret-model", prompt=text, max_tokens=1
    )
    return reply.usage.prompt_tokens_details.cached_tokens


def cached_by_chat(server, tenant, text):
    reply = client(server, tenant).chat.completions.create(
        model="secret-model",
        messages=[{"role": "user", "content": text}],
        max_tokens=1,
        extra_body={"cache_salt": "the same"},
    )
    return reply.usage.prompt_tokens_details.cached_tokens


def cached_by_responses(server, tenant, text):
    responses = client(server, tenant).responses
    reply = responses.create(model="secret-model", input=text, max_output_tokens=1)
    return reply.usage.input_tokens_details.cached_tokens


def cached_by_messages(server, tenant, text):
    messages = anthropic.Anthropic(base_url=server.url, api_key=KEYS[tenant]).messages
    reply = messages.create(
        model="secret-model", messages=[{"role": "user", "content": text}], max_tokens=1
    )
    return reply.usage.cache_read_input_tokens


def cached_by_grpc(server, tenant, text):
    """Its reply has no such figure, but the time that it takes would tell."""
    request = protocol.DecodeRequest(text_content={"text": text}, max_tokens=1)
    stub = protocol.Stub(grpc.insecure_channel(server.address))
    replies = stub.decode(request, metadata=bearer(tenant).items())
    list(replies)
    line = logged(server, dict(replies.trailing_metadata())["x-request-id"])
    assert line["tenant"] == tenant
    return line["cached_tokens"]


@pytest.mark.parametrize(
    "cached",
    [
        cached_by_completions,
        cached_by_chat,
        cached_by_responses,
        cached_by_messages,
        cached_by_grpc,
    ],
)
def test_a_prefix_is_cached_for_its_own_tenant_alone(server, cached):
    text = f"{cached.__name__[::-1]} {ck.QUESTIONS[1]}" * 2
    assert [cached(server, tenant, text) for tenant in KEYS] == [0, 0, 0]
    assert all(cached(server, tenant, text) > 0 for tenant in KEYS)


def test_anothers_response_is_as_one_that_never_was(server):
    mine = client(server, "ada").responses
    stored = mine.create(model="secret-model", input="Hi", max_output_tokens=3)

    def attempts(response_id, item_id):
        with httpx.Client(base_url=f"{server.url}/v1", headers=bearer("ops")) as other:
            bodies = [
                {"input": "Go on", "previous_response_id": response_id},
                {"input": [{"type": "item_reference", "id": item_id}]},
            ]
            replies = [other.request(how, f"/responses/{response_id}") for how in ("GET", "DELETE")]
            for path in ("/responses", "/responses/input_tokens"):
                replies += [other.post(path, json=body) for body in bodies]
        assert not any(reply.is_success for reply in replies)
        return [(reply.status_code, reply.text.replace(item_id, "")) for reply in replies]

    assert attempts(stored.id, stored.output[0].id) == attempts("resp_0", "msg_0")
    assert mine.retrieve(stored.id).output_text == stored.output_text


def test_a_flood_fills_only_its_own_queue(server):
    def begin(tenant):
        completions = client(server, tenant).completions
        return completions.create(model="secret-model", prompt="Go", max_tokens=8000, stream=True)

    flood = []
    try:
        with pytest.raises(openai.RateLimitError):
            for _ in range(20):
                flood.append(begin("ada"))
        assert cached_by_completions(server, "ops", "Me too") == 0
        assert server.metric("jetllama_preemptions_total") > 0  # It did not wait for any to end.
    finally:
        for stream in flood:
            stream.close()


def change_adapter(server, tenant, verb):
    body = {"lora_name": "private"} | ({"lora_path": "private"} if verb == "load" else {})
    return httpx.post(f"{server.url}/v1/{verb}_lora_adapter", json=body, headers=bearer(tenant))


def over_grpc(server, tenant, method, **fields):
    request_type, response_type = protocol.adapter_call(method)
    call = grpc.insecure_channel(server.address).unary_unary(
        f"/{protocol.ADAPTER_SERVICE}/{method}"
    )
    request = request_type(**fields).SerializeToString()
    return response_type.FromString(call(request, metadata=bearer(tenant).items()))


def test_adapters_and_names_need_their_permissions(server):
    assert change_adapter(server, "ada", "load").status_code == 403
    assert change_adapter(server, "ops", "load").status_code == 200
    assert change_adapter(server, "key-1", "unload").status_code == 403
    refused = over_grpc(server, "ada", "unload_lora_adapter", adapter_id="private")
    assert not refused.success and "`adapters` permission" in refused.error_message
    for tenant in ("ada", "key-1"):
        client(server, tenant).completions.create(model="private", prompt="Hi", max_tokens=1)
    used_at = {t: over_grpc(server, t, "models").adapter_infos[0].last_accessed for t in KEYS}
    assert used_at["ada"] == 0 < used_at["ops"]

    def names_seen(headers):
        page = httpx.get(f"{server.url}/metrics", headers=headers).text
        return {name for name in ("secret-model", "private", *KEYS) if f'"{name}"' in page}

    assert names_seen({}) == names_seen({"authorization": "Bearer wrong"}) == set()
    assert names_seen(bearer("ada")) == {"secret-model", "ada"}
    assert eventually(lambda: names_seen(bearer("ops")) == {"secret-model", "private", *KEYS})
    pages = {t: httpx.get(f"{server.url}/metrics", headers=bearer(t)).text for t in ("ada", "ops")}
    for name in ("prompt_tokens", "prefix_hit_tokens", "input_length"):
        assert name in pages["ops"] and name not in pages["ada"]
    assert not any(key in server.log for key in KEYS.values())


def test_a_key_is_all_that_a_caller_needs(server):
    headers = {"host": "llm.example", "origin": "https://app.example"}
    url = f"{server.url}/v1/models"
    assert httpx.get(url, headers=headers | bearer("ada")).status_code == 200
    assert httpx.get(url, headers=headers).status_code == 401
