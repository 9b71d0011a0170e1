"""The shapes of request that coding agents send, and of reply that they need, with a scripted model."""

import asyncio
import json
import logging
import re

import pytest
from openai.types.responses import ResponseStreamEvent
from openresponses_types import types as open_responses
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from jetllama.server import limits
from jetllama.server.dialects import fields, response_store
from jetllama.server.http.routes import build_app
from jetllama.server.streams import Stream
from tests import checkpoints as ck
from tests.chat.chat_templates import source_of
from tests.server.dialects import agent_requests
from tests.server.dialects.scripted import ScriptedService, call_text

pytestmark = pytest.mark.one_size_of_step
LENGTH = 2048
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "chat/completions": {"messages": HELLO},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO, "max_tokens": 99},
}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "description": "Reads a file.", "parameters": PATH}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = ck.write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=2 * LENGTH)
    (template := folder / "own.jinja").write_text(source_of("reasoning"))
    flags = {"max_cache_length": LENGTH, "max_batch_tokens": 128, "chat_template": str(template)}
    with ck.small_llm(folder, **flags) as running:
        yield running


@pytest.fixture(scope="module")
def service(llm):
    return ScriptedService(llm)


@pytest.fixture(scope="module")
def client(service):
    with TestClient(
        build_app(service, "tiny", only_that_model=False), "http://localhost"
    ) as connected:
        yield connected


def post(client, route, **fields):
    return client.post(f"/v1/{route}", json=BODIES.get(route, {}) | fields)


def served(client, route, **fields):
    reply = post(client, route, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events_of(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]


def streamed_output(client, **fields):
    """A streamed response's items, once OpenAI's own types have checked each event."""
    events = events_of(post(client, "responses", stream=True, **fields))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    return items


@pytest.mark.parametrize(
    ("route", "extra"),
    [
        ("responses", {"client_metadata": {"window": "1"}, "text": {"verbosity": "low"}}),
        ("responses", {"tools": [{"type": "web_search"}], "include": ["web_search_call.results"]}),
        ("responses", {"input": [{"type": "web_search_call"}, {**HELLO[0], "phase": "x"}]}),
        ("chat/completions", {"verbosity": "low", "echo": False, "typical_p": 1.0}),
        ("chat/completions", {"messages": [{**HELLO[0], "provider_specific_fields": {"a": 1}}]}),
        ("messages", {"messages": [{**HELLO[0], "output_config": {"effort": "low"}}]}),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "n": 1}),
    ],
)
def test_what_cannot_change_the_answer_is_served(client, service, route, extra):
    served(client, route)
    served(client, route, **extra)
    assert service.prompts[-1] == service.prompts[-2]


@pytest.mark.parametrize("route", BODIES)
def test_an_unknown_field_is_ignored_and_logged_once(client, route, caplog, monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            served(client, route, **{"next_year's\nidea": 1})
    assert caplog.messages == [
        'Requests have the field "next_year\'s\\nidea", which is ignored here'
    ]


@pytest.mark.parametrize(
    ("route", "extra", "words"),
    [
        (
            "chat/completions",
            {"temprature": 0},
            "`temprature` is not a field; did you mean `temperature`",
        ),
        ("chat/completions", {"maxTokens": 5}, "did you mean `max_tokens`"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "contnet": "Hi"}]},
            "messages.0.contnet",
        ),
        ("chat/completions", {"typical_p": 0.5}, "`typical_p` is not supported"),
        ("chat/completions", {"echo": True}, "`echo` is not supported"),
        ("chat/completions", {"system": "Be brief."}, "`system` is not supported"),
        ("responses", {"max_tokens": 5}, "`max_tokens` is not supported"),
        ("responses", {"conversation": "conv_1"}, "`conversation` is not supported"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "local_shell"),
        ("responses", {"tools": [READ], "tool_choice": {"type": "web_search"}}, "web_search"),
        ("responses", {"input": [{"type": "compaction"}]}, "compaction"),
        ("messages", {"stop": ["x"]}, "`stop` is not supported"),
        (
            "messages",
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "hosted tool 'web_search'",
        ),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(client, route, extra, words):
    reply = post(client, route, **extra)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_number_that_json_lacks_is_echoed_as_null(client):
    fields = '"tools": [{"type": "web_search", "a": [1e999, 0.5]}], "metadata": {"b": NaN}'
    reply = client.post("/v1/responses", content=f'{{"input": "Hi", {fields}}}').json()
    assert reply["tools"] == [{"type": "web_search", "a": [None, 0.5]}]
    assert reply["metadata"] == {"b": None}


def test_a_tool_in_a_namespace_and_a_custom_one_make_a_round_trip(client, service):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}}
    patch["format"]["definition"] = 'start: "*** Begin"'
    files = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ]}
    tools = [patch, files, {"type": "web_search"}]
    written = f"{call_text('files.read', path='a')}\n{call_text('patch', input='*** Begin')}"
    service.answers = [written]
    read, custom = streamed_output(client, tools=tools)
    assert "On disk." in service.prompts[-1] and "*** Begin" in service.prompts[-1]
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "files", "read")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "*** Begin")
    results = [
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Patched."},
        {"type": "function_call_output", "call_id": read["call_id"], "output": "Text."},
    ]
    served(client, "responses", tools=tools, input=[*HELLO, read, custom, *results])
    assert service.prompts[-1].startswith(service.prompts[-2] + "\n" + written)
    assert re.search(r"Text\..*Patched\.", service.prompts[-1], re.DOTALL)


def test_a_search_loads_a_tool_for_responses_and_leaves_the_prefix_alone(client, service):
    deferred = READ | {"defer_loading": True}
    items = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH, deferred]}, *HELLO]
    service.answers = [call_text("tool_search", query="read"), call_text("read", path="a")]
    (search,) = streamed_output(client, input=items)
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "read"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred]}
    (call,) = streamed_output(client, input=[*items, search, found])
    first, second = service.prompts[-2:]
    assert call["name"] == "read" and second.startswith(first)
    assert (first.count("Reads a file."), second.count("Reads a file.")) == (0, 1)
    served(client, "responses", tools=[deferred, {"type": "tool_search"}])  # A hosted search.
    assert "Reads a file." in service.prompts[-1]


def used(name, *blocks):
    """Anthropic's turns for a call and its result."""
    use = {"type": "tool_use", "id": "1", "name": name, "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def test_a_reference_loads_a_tool_for_messages_and_leaves_the_prefix_alone(client, service):
    read = {"name": "read", "description": "Reads a file.", "input_schema": PATH}
    tools = [{"name": "search", "input_schema": {"type": "object"}}, read | {"defer_loading": True}]
    served(client, "messages", tools=tools)
    service.answers = [call_text("read", path="a")]
    turns = [*HELLO, *used("search", {"type": "tool_reference", "tool_name": "read"})]
    (use,) = served(client, "messages", tools=tools, messages=turns)["content"]
    first, second = service.prompts[-2:]
    assert (use["name"], use["input"]) == ("read", {"path": "a"})
    assert second.startswith(first.removesuffix("<think></think>"))
    assert (first.count("Reads a file."), second.count("Reads a file.")) == (0, 1)


@pytest.mark.parametrize("route", BODIES)
def test_an_image_in_a_result_becomes_a_note(client, service, route):
    text = {"type": "text", "text": "A cat."}
    result = {"role": "tool", "tool_call_id": "1", "content": [text, {"type": "image_url"}]}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [text, {"type": "input_image"}],
    }
    body = {
        "chat/completions": {"messages": [*HELLO, result]},
        "responses": {"input": [*HELLO, output]},
        "messages": {"messages": [*HELLO, *used("look", text, {"type": "image"})]},
    }
    served(client, route, **body[route])
    assert "A cat.\n[An image was left out here" in service.prompts[-1]


def test_the_billing_line_does_not_spoil_the_prefix(client, service):
    for code in ("11111", "22222"):
        lines = [f"x-anthropic-billing-header: cch={code};", "Write calmly. " * 20]
        reply = served(
            client, "messages", system=[{"type": "text", "text": each} for each in lines]
        )
    assert reply["usage"]["input_tokens"] <= 16 < reply["usage"]["cache_read_input_tokens"]
    assert "system\nWrite calmly." in service.prompts[-1]


@pytest.mark.parametrize("words", [3 * LENGTH, 100 * LENGTH])
@pytest.mark.usefixtures("as_a_command")
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_match(client, words):
    turns = [{"role": "user", "content": "q " * words}]
    messages = post(client, "messages", messages=turns).json()["error"]["message"]
    tokens, limit = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", messages).groups()
    assert (
        int(tokens) > int(limit) == LENGTH and f"--max_cache_length, up to {2 * LENGTH}" in messages
    )
    for reply in (
        post(client, "chat/completions", messages=turns),
        post(client, "responses", input=turns),
    ):
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
        assert error["message"].startswith(
            f"This model's maximum context length is {LENGTH} tokens"
        )
        assert "--max_cache_length" in error["message"]


def test_an_answer_that_fills_the_context_says_so(client, service):
    tools = [{"name": "read", "input_schema": PATH}]
    service.answers = ["q " * LENGTH] * 2
    assert served(client, "messages", tools=tools, max_tokens=5)["stop_reason"] == "max_tokens"
    turns = [{"role": "user", "content": "q" * (LENGTH - 300)}]
    filled = served(client, "messages", tools=tools, messages=turns, max_tokens=32000)
    assert filled["stop_reason"] == "model_context_window_exceeded"


def test_responses_and_their_events_fit_the_open_responses_schema(client, service):
    bare = {"type": "function", "name": "now"}
    service.answers = [f"Let me see.\n{call_text('read', path='a')}"] * 2
    open_responses.ResponseResource.model_validate(served(client, "responses", tools=[READ, bare]))
    for event in events_of(post(client, "responses", tools=[READ, bare], stream=True)):
        words = re.split(r"[._]", event["type"])
        getattr(open_responses, f"{''.join(map(str.title, words))}StreamingEvent").model_validate(
            event
        )


def test_a_stored_response_can_be_fetched_referred_to_counted_and_deleted(client, service):
    first = served(client, "responses", tools=[READ], instructions="Be brief.")
    assert client.get(f"/v1/responses/{first['id']}").json() == first
    second = served(client, "responses", previous_response_id=first["id"], input="Why?")
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    body = {"input": [*HELLO, reference, {"role": "user", "content": "Why?"}]}
    served(client, "responses", **body)
    assert service.prompts[-1] == service.prompts[-2] and "OK" in service.prompts[-1]
    counted = served(client, "responses/input_tokens", **body)
    assert counted["input_tokens"] == second["usage"]["input_tokens"]

    assert client.delete(f"/v1/responses/{first['id']}").json()["deleted"] is True
    for gone in (client.get, client.delete):
        assert gone(f"/v1/responses/{first['id']}").status_code == 404
    assert post(client, "responses", **body).status_code == 404
    served(client, "responses", previous_response_id=second["id"], input="And?")
    assert re.search("Hello.*OK.*Why.*OK.*And", service.prompts[-1], re.DOTALL)


def stored(name, tools=()):
    output = [{"id": f"msg_{name}", "content": name}]
    return {"id": name, "output": output, "tools": list(tools), "instructions": None, "text": {}}


def test_a_chain_of_responses_is_charged_for_its_history_and_its_tools_once():
    store, items = response_store.ResponseStore(), []
    for turn in range(130):
        items.append({"role": "user", "content": f"{turn:04}" * 250})
        store.put(stored(str(turn), [{"description": "x" * 40_000}]), items)
        items = store.conversation(str(turn))
    assert 130 * 1000 + 40_000 < store.size < 2 * (130 * 1000 + 40_000)
    for turn in range(130):
        store.delete(str(turn))
    assert store.size == 0


def test_a_full_store_forgets_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 2500)
    store = response_store.ResponseStore()
    for name in "abc":
        store.put(stored(name), [{"content": name * 1000}])
        store.response("a")
    assert store.item("msg_c") == stored("c")["output"][0]
    with pytest.raises(response_store.NotFoundError):
        store.item("msg_b")


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        ("chat/completions", ": keep-alive"),
        ("messages", "event: ping"),
        ("responses", "event: response.in_p"),
    ],
)
def test_a_stream_shows_that_it_is_alive_while_a_prompt_is_read(client, monkeypatch, route, sign):
    deltas = Stream.__aiter__

    async def after_a_while(stream):
        for _ in range(20):
            await asyncio.sleep(0.01)
        async for each in deltas(stream):
            yield each

    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(Stream, "__aiter__", after_a_while)
    text = post(client, route, stream=True).text
    assert text[: re.search('"OK?"', text).start()].count(sign) > 2


def test_each_whole_request_of_an_agent_is_served(client, source):
    for path, body in agent_requests.recorded() if source == "published" else agent_requests.OWN:
        assert "OK" in "".join(re.findall('"(O|K|OK)"', client.post(path, json=body).text)), body
