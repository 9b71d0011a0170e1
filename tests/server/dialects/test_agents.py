"""The `openai` and `anthropic` packages use tools through a real server, on a model that was trained to."""

import json

import anthropic
import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests import checkpoints as ck
from tests.chat.toolbox import QUESTION, RESULT, TOOLS, WEATHER
from tests.processes import serving

pytestmark = pytest.mark.slow
KEY = "sesame"
FLAT_TOOLS = [{"type": "function", "strict": True, **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in FLAT_TOOLS
]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    flags = ["--dtype=bfloat16", "--quantize_weights", "--max_cache_length=1024", "--temperature=0"]
    folder = ck.download("ibm-granite/granite-4.0-350m")
    with serving(folder, *flags, f"--api_key={KEY}") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


def validated(kind, parsed):
    """The packages build their objects without checking them, so this does."""
    return TypeAdapter(kind).validate_python(parsed.to_dict(warnings=False))


def chat(client, stream, **request):
    if not stream:
        return validated(ChatCompletion, client.chat.completions.create(model="m", **request))
    with client.chat.completions.stream(
        model="m", stream_options={"include_usage": True}, **request
    ) as events:
        for event in events:
            if event.type == "chunk":
                validated(ChatCompletionChunk, event.chunk)
        return events.get_final_completion()


@streamed_or_not
def test_a_round_trip_by_chat_completions_reuses_its_first_turn(client, stream):
    first = chat(client, stream, messages=[QUESTION], tools=TOOLS)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(client, stream, messages=[QUESTION, choice.message, result], tools=TOOLS)
    assert second.choices[0].finish_reason == "stop" and "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16


def respond(client, stream, **request):
    if not stream:
        return validated(Response, client.responses.create(model="m", **request))
    events = list(client.responses.create(model="m", stream=True, **request))
    for number, event in enumerate(events):
        assert validated(ResponseStreamEvent, event).sequence_number == number
    response = events[-1].response
    texts = [item.arguments for item in response.output if item.type == "function_call"]
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == response.output_text + "".join(texts) and len(deltas) > 1
    return response


@streamed_or_not
@pytest.mark.parametrize("stored", [False, True])
def test_a_round_trip_by_responses(client, stream, stored):
    first = respond(client, stream, input=QUESTION["content"], tools=FLAT_TOOLS, store=stored)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    following = {"previous_response_id": first.id, "input": [result]}
    if not stored:
        with pytest.raises(openai.BadRequestError, match="previous_response_id") as caught:
            respond(client, stream, **following)
        assert caught.value.code == "previous_response_not_found"
        following = {"input": [QUESTION, *first.output, result]}
    second = respond(client, stream, tools=FLAT_TOOLS, **following)
    assert second.status == "completed" and "17" in second.output_text


def test_responses_give_structured_output_and_say_when_they_are_cut(client):
    class Capital(BaseModel):
        city: str

    request = {"model": "m", "input": "What is the capital of France?"}
    with client.responses.stream(text_format=Capital, **request) as events:
        assert events.get_final_response().output_parsed == Capital(city="Paris")
    assert events.get_final_response().text.format.type == "json_schema"
    cut = client.responses.create(max_output_tokens=2, **request)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def message(claude, stream, **request):
    request = {"model": "m", "max_tokens": 100, **request}
    if not stream:
        return validated(anthropic.types.Message, claude.messages.create(**request))
    for event in claude.messages.create(stream=True, **request):
        validated(anthropic.types.RawMessageStreamEvent, event)
    with claude.messages.stream(**request) as events:
        return events.get_final_message()


@streamed_or_not
def test_a_round_trip_by_anthropics_messages(claude, stream):
    first = message(claude, stream, messages=[QUESTION], tools=ANTHROPIC_TOOLS)
    (use,) = first.content
    assert (first.stop_reason, use.name, use.input) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    result["cache_control"] = {"type": "ephemeral"}
    turns = [QUESTION, {"role": "assistant", "content": first.content}]
    turns.append({"role": "user", "content": [result]})
    second = message(claude, stream, messages=turns, tools=ANTHROPIC_TOOLS)
    assert second.stop_reason == "end_turn" and "17" in second.content[0].text
    counted = claude.messages.count_tokens(model="m", messages=turns, tools=ANTHROPIC_TOOLS)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@streamed_or_not
def test_a_prefill_goes_on_until_its_stop_sequence(claude, stream):
    turns = [
        {"role": "user", "content": "Count to ten."},
        {"role": "assistant", "content": "1, 2, 3,"},
    ]
    reply = message(claude, stream, messages=turns, stop_sequences=["9", ", 6"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " 4, 5",
        "stop_sequence",
        ", 6",
    )


def test_forced_hosted_tools_images_and_wrong_keys_are_refused_in_each_shape(
    server, client, claude
):
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    for request, words in (
        ({"messages": [{"role": "user", "content": [image]}]}, "reads only text"),
        (
            {"messages": [QUESTION], "tools": [{"type": "bash_20250124", "name": "bash"}]},
            "bash_2025",
        ),
    ):
        with pytest.raises(anthropic.BadRequestError, match=words) as caught:
            message(claude, False, **request)
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    for request, words in (
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "Hi", "tool_choice": {"type": "web_search"}}, "web_search"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            respond(client, False, **request)
    refusal = httpx.post(f"{server.url}/v1/messages", headers={"x-api-key": "wrong"})
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (401, "authentication_error")


def test_tool_choice_forces_a_call_or_forbids_one(client):
    hello = [{"role": "user", "content": "Say hello."}]
    named = {"type": "function", "function": {"name": "get_weather"}}
    forced = chat(client, False, messages=hello, tools=TOOLS, tool_choice=named)
    assert forced.choices[0].message.tool_calls[0].function.name == "get_weather"
    for messages, choice in ((hello, "auto"), ([QUESTION], "none")):
        reply = chat(
            client, False, messages=messages, tools=[WEATHER], tool_choice=choice, max_tokens=20
        )
        assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls


def test_arguments_may_come_in_another_order_than_the_schema_s(client):
    dates = {
        "type": "object",
        "properties": {"end": {"type": "string"}, "start": {"type": "string"}},
    }
    function = {"name": "list_events", "description": "List events", "parameters": dates}
    asked = [{"role": "user", "content": "List events from 2027-01-05 to 2027-01-09."}]
    reply = chat(client, False, messages=asked, tools=[{"type": "function", "function": function}])
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"start": "2027-01-05", "end": "2027-01-09"}


def test_an_answer_has_the_keys_of_its_schema_even_if_they_are_optional(client):
    schema = {"type": "object", "properties": {"author": {"type": "string"}}}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    reply = respond(client, False, input="Who wrote Hamlet?", text=text)
    assert json.loads(reply.output_text) == {"author": "William Shakespeare"}
