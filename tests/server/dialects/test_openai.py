"""The `openai` package against a real server process."""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest
import torch
import transformers

from tests import checkpoints as ck
from tests.processes import serving

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def server(smol):
    with serving(smol, "--served_model_name=smol") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


def test_models(client):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("smol").id]
        == ["smol"]
    )
    with pytest.raises(
        openai.NotFoundError, match="'other' is not served here; use 'smol'"
    ) as caught:
        client.completions.create(model="other", prompt="x")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_chat_is_what_transformers_gives_whole_or_streamed(client, smol, tokenizer):
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    answer = ck.oracle_greedy(smol, ids, 100, eos_token_id=2)
    expected = tokenizer.decode(answer, skip_special_tokens=True)
    reply = client.chat.completions.create(model="smol", messages=MESSAGES, temperature=0)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(answer))

    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    *chunks, last = client.chat.completions.create(model="smol", messages=parts, **options)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens == 32


def test_a_reply_can_be_sent_back_as_it_came(client):
    options = {
        "model": "smol",
        "max_completion_tokens": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "user": "u",
    }
    first = client.chat.completions.create(messages=MESSAGES, temperature=0, **options).choices[0]
    assert first.finish_reason == "length" and len(first.logprobs.content[2].top_logprobs) == 2
    assert (
        b"".join(bytes(entry.bytes) for entry in first.logprobs.content).decode()
        == first.message.content
    )
    again = [*MESSAGES, first.message.model_dump(), *MESSAGES]
    assert client.chat.completions.create(messages=again, **options).usage.completion_tokens > 0


def test_openais_fields_that_cannot_change_the_answer_are_accepted(client):
    options = {"model": "smol", "max_completion_tokens": 4, "temperature": 0}
    part = {"type": "text", "text": MESSAGES[0]["content"]}
    reply = client.chat.completions.create(
        messages=[
            {"role": "user", "content": [part | {"prompt_cache_breakpoint": {"mode": "explicit"}}]}
        ],
        prompt_cache_options={"mode": "explicit"},
        reasoning_effort="none",
        verbosity="medium",
        **options,
    )
    assert reply.choices == client.chat.completions.create(messages=MESSAGES, **options).choices


def test_completions_take_text_ids_or_a_list_of_either(client, tokenizer):
    def texts(prompt, **options):
        reply = client.completions.create(
            model="smol", prompt=prompt, max_tokens=2, temperature=0, **options
        )
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    ids = tokenizer(PROMPT).input_ids
    assert texts(PROMPT) == texts(ids) == texts([ids]) == [" Paris."]
    assert texts([PROMPT, "1, 2, 3,"], n=2) == [" Paris.", " Paris.", " 4", " 4"]
    assert texts(ids, echo=True) == [f"{PROMPT} Paris."]
    assert texts(PROMPT, stop=["ris."]) == [" Pa"]
    assert texts(PROMPT, extra_body={"stop_token_ids": tokenizer(".").input_ids}) == [" Paris"]


def test_echo_with_no_new_tokens_scores_the_prompt(client, smol, tokenizer):
    reply = client.completions.create(
        model="smol", prompt=PROMPT, echo=True, logprobs=1, max_tokens=0
    )
    (choice,), ids = reply.choices, tokenizer(PROMPT).input_ids
    expected = torch.tensor(ck.oracle_logits(smol, ids)).log_softmax(-1)[
        range(len(ids) - 1), ids[1:]
    ]
    assert (choice.text, reply.usage.completion_tokens, choice.logprobs.token_logprobs[0]) == (
        PROMPT,
        0,
        None,
    )
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert all(
        PROMPT.startswith(t, at)
        for t, at in zip(choice.logprobs.tokens, choice.logprobs.text_offset)
    )


def test_offsets_count_typed_special_tokens_and_partial_characters_keep_their_own_labels(client):
    prompt = "<|im_start|>user\n🦙🦙 hi"
    scores = (
        client.completions.create(model="smol", prompt=prompt, echo=True, logprobs=5, max_tokens=0)
        .choices[0]
        .logprobs
    )
    assert prompt[scores.text_offset[-1] :] == scores.tokens[-1] == " hi"
    assert any(token.startswith("bytes:\\x") for token in scores.tokens)
    assert all(len(top) >= 5 for top in scores.top_logprobs[1:])


def test_vllms_sampling_options_are_top_level_fields(client):
    def text(**options):
        return (
            client.completions.create(model="smol", prompt=PROMPT, extra_body=options)
            .choices[0]
            .text
        )

    assert text(top_k=1) == text(min_p=1) == text(top_p=0) == text(temperature=0)
    assert text(seed=5, temperature=2) == text(seed=5, temperature=2) != text(seed=6, temperature=2)
    assert text(logit_bias={"2": 100}) == "" == text(logit_bias={"2": 100}, ignore_eos=True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "`tools` has one of type 'web_search'"),
        ({"typical_p": 0.5}, "`typical_p` is not supported"),
        ({"temperature": -1}, "`temperature`"),
        ({"temperature": "hot"}, "`temperature`"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "schema is invalid",
        ),
        ({"n": 65}, "`n`"),
        ({"stop": ["x"] * 17}, "`stop`"),
        ({"logit_bias": {"x": 1}}, "`logit_bias"),
        ({"messages": []}, "`messages`"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "`messages` has a part of type image_url",
        ),
        ({"messages": [{"role": "user", "content": "word " * 300}]}, "the limit is 256"),
        ({"messages": [{"role": "user", "content": "word " * 500_000}]}, "the limit is 256"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_wrong_or_unsupported_is_a_400_that_names_it(client, fields, words, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(
            model="smol", messages=MESSAGES, stream=stream, extra_body=fields
        )
    assert words in caught.value.body["message"] and caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"prompt": [' + b"0.5," * 900_000 + b"1]}", 400),
        (b"\xff", 400),
        (b'{"prompt": "x", "temperature": NaN}', 400),
        (b" " * (5 << 20), 413),
    ],
    ids=range(6),
)
def test_a_malformed_body_gets_openais_error_shape(server, body, status):
    reply = httpx.post(f"{server.url}/v1/completions", content=body)
    assert reply.status_code == status and set(reply.json()["error"]) == {
        "message",
        "type",
        "param",
        "code",
    }


def test_errors_carry_openais_codes(server):
    def code(path, **body):
        reply = httpx.post(server.url + path, json=body)
        return reply.status_code, reply.json()["error"]["code"]

    assert code("/v1/completions", prompt="x", typical_p=0.5) == (400, "unsupported_parameter")
    assert code("/v1/completions", prompt="word " * 300) == (400, "context_length_exceeded")
    assert code("/v1/completions", prompt="x", temperature=-1) == (400, None)
    assert code("/v1/moderations") == (404, None)


def test_parse_gives_a_pydantic_model(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool
        size: Literal["small", "large"]

    reply = client.chat.completions.parse(
        model="smol", messages=MESSAGES, response_format=City, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, City)
    options = {"model": "smol", "messages": MESSAGES, "temperature": 0}
    reply = client.chat.completions.create(
        **options, response_format={"type": "json_object"}, max_tokens=150
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    reply = client.chat.completions.create(
        **options, extra_body={"regex": "(Lyon|Paris), naturally"}
    )
    assert reply.choices[0].message.content == "Paris, naturally"


def test_tokenize_and_detokenize(server, tokenizer):
    tokens = httpx.post(f"{server.url}/tokenize", json={"prompt": PROMPT}).json()["tokens"]
    assert tokens == tokenizer(PROMPT).input_ids
    assert httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json() == {
        "prompt": PROMPT
    }
    assert httpx.post(f"{server.url}/detokenize", json={"tokens": [-1]}).status_code == 400


def test_metrics_count_requests_and_prompts_stay_out_of_the_log(server, client):
    names = [
        "request_success_count_total",
        "request_output_length_sum",
        "time_to_first_token_count",
    ]
    before = [server.metric(f"jetstream_{name}") for name in names]
    client.completions.create(model="smol", prompt="a secret prompt", max_tokens=3, temperature=0)
    assert [server.metric(f"jetstream_{name}") - old for name, old in zip(names, before)] == [
        1,
        3,
        1,
    ]
    for name in (
        "jetstream_prefill_backlog_size",
        "jetstream_slots_used_percentage",
        "jetllama_preemptions_total",
    ):
        assert server.metric(name) == 0
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert (
        "secret" not in server.log and "France" not in server.log and "Traceback" not in server.log
    )
