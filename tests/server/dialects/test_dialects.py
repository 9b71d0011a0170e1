"""The HTTP application in this process, over a tiny model: a new API, and OpenAI's field names."""

import json

import fastapi.openapi.models
import jsonschema
import numpy as np
import pytest
from starlette.testclient import TestClient

from jetllama import Delta
from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.bodies import Body
from jetllama.server.dialects.dialect import HttpDialect, ServedModel
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.tenants import Tenants, unnamed_keys
from tests import checkpoints as ck

KEY = "sesame"
MESSAGES = [{"role": "user", "content": "Why?"}]


class TelegramBody(Body):
    message: str
    words: int = 6
    copies: int = 1
    live: bool = False


class Telegram(HttpDialect):
    """A whole API, with its own fields, key, frames and errors."""

    def __init__(self, data, served):
        self.body = TelegramBody.parse(data)

    @staticmethod
    def api_key(headers):
        return headers.get("x-stamp", "")

    def spelling(self):
        return {"max_tokens": "words", "n": "copies"}

    def query(self):
        conversation = Conversation.of([{"role": "user", "content": self.body.message}])
        params = SamplingParams(max_tokens=self.body.words, n=self.body.copies, temperature=0)
        return Query(prompts=[conversation], params=params, stream=self.body.live)

    def whole(self, completions, answers):
        return {
            "copies": [each.text for each in completions],
            "ends": [each.finish_reason for each in completions],
        }

    def frames(self, deltas, answers):
        return "".join(delta.text + (" STOP" if delta.finish_reason else "") for delta in deltas)

    def last_frames(self, answers):
        return f" {answers.usage().answer_tokens} WORDS"

    def error_frames(self, error):
        return " LINE DOWN"

    @staticmethod
    def error_body(error):
        return {"regret": str(error), "about": error.field}


@pytest.fixture(scope="module")
def llm(endless):
    with ck.small_llm(endless) as running:
        yield running


@pytest.fixture
def client(llm, monkeypatch):
    monkeypatch.setitem(HTTP_DIALECTS, "/telegram", Telegram)
    app = build_app(
        Service(llm.client, Metrics(None), Tenants(unnamed_keys([KEY]))),
        "tiny",
        only_that_model=False,
    )
    with TestClient(app) as connected:
        yield connected


def telegram(client, stamp=KEY, **body):
    return client.post("/telegram", json={"message": "Why?", **body}, headers={"X-Stamp": stamp})


def post(client, path, **body):
    prompt = {"messages": MESSAGES} if "chat" in path else {"prompt": "Why?"}
    headers = {"Authorization": f"Bearer {KEY}"}
    return client.post(f"/v1/{path}", json=prompt | body, headers=headers)


def streamed_choices(reply):
    *frames, done = reply.text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in frames]


def test_a_new_dialect_answers_whole_and_streamed(client, llm):
    (expected,) = llm.chat(MESSAGES, ck.greedy(6))
    assert expected.text
    assert telegram(client, copies=2).json() == {
        "copies": [expected.text] * 2,
        "ends": ["length"] * 2,
    }
    assert telegram(client, live=True).text == f"{expected.text} STOP 6 WORDS"


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({"stamp": "forged"}, 401, None),
        ({"words": -1}, 400, "words"),
        ({"copies": 65}, 400, "copies"),
        ({"urgent": True}, 400, "urgent"),
        ({"message": "x" * (5 << 20)}, 413, None),
    ],
)
def test_a_new_dialect_refuses_in_its_own_shape_and_names(client, body, status, field):
    reply = telegram(client, **body)
    assert (reply.status_code, reply.json()["about"]) == (status, field)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logprobs": 2}, "logprobs"),
        ("chat/completions", {"max_completion_tokens": -1}, "max_completion_tokens"),
        ("chat/completions", {"max_tokens": -2}, "max_tokens"),
        ("completions", {"logprobs": 21, "echo": True}, "logprobs"),
        (
            "completions",
            {"num_beams": 2, "response_format": {"type": "json_object"}},
            "response_format",
        ),
        ("completions", {"num_beams": 2, "stream": True}, "stream"),
    ],
)
def test_an_error_names_the_field_that_was_sent(client, path, body, field):
    reply = post(client, path, **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field)
    assert error["message"].startswith(f"`{field}`")


def test_a_streamed_chat_sends_its_last_text_and_then_only_the_reason(client, llm):
    (expected,) = llm.chat(MESSAGES, ck.greedy(6))
    reply = post(client, "chat/completions", max_tokens=6, temperature=0, stream=True)
    *texts, last = streamed_choices(reply)
    assert "".join(choice["delta"]["content"] for choice in texts) == expected.text
    assert {choice["finish_reason"] for choice in texts} == {None}
    assert (last["delta"], last["finish_reason"]) == ({"content": ""}, "length")


def test_streamed_completions_add_up_to_the_whole_reply(client):
    body = {"prompt": ["Why?", "How so?"], "n": 2, "max_tokens": 5, "temperature": 0}
    body |= {"echo": True, "logprobs": 1}
    whole = post(client, "completions", **body).json()["choices"]
    streamed = streamed_choices(post(client, "completions", **body, stream=True))
    assert [choice["text"][:4] for choice in whole] == ["Why?", "Why?", "How ", "How "]
    for choice in whole:
        parts = [part for part in streamed if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * 4 + ["length"]
        for key in ("tokens", "text_offset"):
            joined = [entry for part in parts for entry in part["logprobs"][key]]
            assert joined == choice["logprobs"][key]


@pytest.mark.parametrize(
    "extra",
    [
        {"stop": ""},
        {"stop": [""]},
        {"max_tokens": 6.0, "n": 1.0, "seed": 1.0},
        {"best_of": 2, "n": 2},
        {"priority": 0},
        {"cache_prompt": True},
        {"stream_options": {"continuous_usage_stats": True}},
    ],
)
@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_what_other_servers_clients_send_changes_nothing(client, path, extra):
    plain = {"max_tokens": 6, "temperature": 0}
    reply = post(client, path, **plain | extra)
    assert reply.json()["choices"][0] == post(client, path, **plain).json()["choices"][0]


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        ("responses", {"max_tool_calls": 1, "reasoning": {"generate_summary": "auto"}}),
        ("messages", {"speed": "standard", "thinking": {"type": "between_tools"}}),
    ],
)
def test_what_the_official_clients_can_send_changes_nothing(client, path, extra):
    def answer(**fields):
        reply = client.post(f"/v1/{path}", json={"temperature": 0, **fields}, headers=headers)
        assert reply.status_code == 200, reply.text
        return (
            reply.json()["output"][0]["content"] if path == "responses" else reply.json()["content"]
        )

    headers = {"authorization": f"Bearer {KEY}"}
    plain = {"input": "Why?", "max_output_tokens": 6}
    if path == "messages":
        plain = {"messages": MESSAGES, "max_tokens": 6}
    assert answer(**plain, **extra) == answer(**plain)


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_max_tokens_of_minus_one_is_no_limit(client, llm, path):
    assert post(client, path, max_tokens=-1).json()["usage"]["total_tokens"] == llm.layout.length
    for wrong in ({"max_tokens": 6.5}, {"best_of": 3, "n": 2}):
        assert post(client, path, **wrong).status_code == 400


@pytest.mark.parametrize("usage", [False, True])
@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_preformatted_chunks_are_those_that_json_would_make(llm, path, usage):
    prompt = {"messages": MESSAGES} if "chat" in path else {"prompt": "Why?"}
    body = {**prompt, "n": 2, "stream": True, "stream_options": {"include_usage": usage}}
    served = ServedModel('the "<text>" model', llm.tokenizer)
    dialect = HTTP_DIALECTS[f"/v1/{path}"](json.dumps(body).encode(), served)
    answers = Answers(llm.client.input_processor.admit(dialect.query()))
    dialect.frames([Delta(0, [1], "a"), Delta(1, [2], "b")], answers)
    texts = ["", '"\\\n\r', "<text>", "é🦙\u2028", "data: [DONE]\n\n"]
    deltas = [Delta(index % 2, [3], text) for index, text in enumerate(texts)]
    assert len(dialect._templates) == 2
    assert dialect.frames(deltas, answers) == "".join(dialect._chunks(d, answers) for d in deltas)


def test_the_openapi_description_fits_real_requests_and_replies(client):
    document = client.get("/openapi.json").json()
    fastapi.openapi.models.OpenAPI.model_validate(document)
    assert document["info"]["version"] == client.get("/version").json()["version"]

    def check(instance, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(instance, {**schema, "components": document["components"]})

    for path, body in {
        "/v1/completions": {"prompt": [1, 2], "logprobs": 1, "max_tokens": 2},
        "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
        "/tokenize": {"prompt": "Why?"},
        "/detokenize": {"tokens": [5]},
    }.items():
        operation = document["paths"][path]["post"]
        reply = client.post(path, json=body, headers={"Authorization": f"Bearer {KEY}"})
        check(body, operation["requestBody"])
        check(reply.json(), operation["responses"]["200"])
        with pytest.raises(jsonschema.ValidationError):
            check({**body, "model": 5}, operation["requestBody"])


def answer(client, path="completions", **body):
    reply = post(client, path, **{"max_tokens": 8, "temperature": 0, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"structured_outputs": {"choice": ["a.b(", "a.b("]}}, "a.b("),
        ({"structured_outputs": {"json": '{"const": 7}'}}, "7"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_regex": "ab"}, "ab"),
        ({"guided_choice": ["a|"]}, "a|"),
        ({"regex": "abcd", "stop": "c"}, "ab"),
        ({"regex": "abcd", "stop": "c", "include_stop_str_in_output": True}, "abc"),
        ({"regex": "1(23){3}", "stop": "2", "min_tokens": 2}, "123"),
        ({"logit_bias": {"0": 100}, "max_tokens": 2, "skip_special_tokens": False}, "<s><s>"),
    ],
)
def test_vllms_ways_to_shape_an_answer(client, body, text):
    assert answer(client, **body)["choices"][0]["text"] == text


def test_min_tokens_holds_back_a_stop_token(client):
    body = {"stop_token_ids": [9], "logit_bias": {"9": 100}, "return_token_ids": True}
    ids = answer(client, min_tokens=3, **body)["choices"][0]["token_ids"]
    assert ids.index(9) == len(ids) - 1 == 3


def test_vllms_ways_to_shape_a_prompt(client, llm, endless):
    def prompt_of(path="completions", **body):
        reply = answer(client, path, return_token_ids=True, **body)
        return (reply if "chat" in path else reply["choices"][0])["prompt_token_ids"]

    ids = llm.tokenizer.encode("Why?")
    assert prompt_of() == ids and prompt_of(add_special_tokens=False) == ids[1:]
    assert prompt_of(truncate_prompt_tokens=2) == ids[-2:]
    assert len(prompt_of(prompt="x" * 99_999, truncate_prompt_tokens=-1)) == llm.layout.length - 8
    asked = prompt_of("chat/completions", continue_final_message=True)
    assert llm.tokenizer.decode(asked) == "user: Why?"
    first, *scored = answer(client, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    logits = ck.oracle_logits(endless, ids)[:-1]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for entry, token, row in zip(scored, ids[1:], expected, strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-3)
        assert entry[str(row.argmax())]["rank"] == 1
    info = client.get("/tokenizer_info", headers={"Authorization": f"Bearer {KEY}"}).json()
    assert first is None and (info["bos_token"], info["chat_template"]) == ("<s>", ck.TEMPLATE)
