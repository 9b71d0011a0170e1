"""Each API's own client, and `LLM`, make a round trip in formats that have channels or tags."""

import json
from typing import NamedTuple

import anthropic
import openai
import pytest
import tokenizers
from starlette.testclient import TestClient

from jetllama import Completion, SamplingParams
from jetllama.server.http.routes import build_app
from jetllama.tokenization import markers
from tests import checkpoints as ck
from tests.chat.chat_templates import END_OF_TURN, source_of
from tests.chat.toolbox import CALL, QUESTION, RESULT, TOOLS
from tests.server.dialects.scripted import ScriptedService
from tests.server.dialects.test_agents import (
    ANTHROPIC_TOOLS,
    FLAT_TOOLS,
    chat,
    streamed_or_not,
)

pytestmark = pytest.mark.one_size_of_step
NEXT = "<|end|><|start|>assistant"


class Script(NamedTuple):
    calling: str  # The reasoning "Hm.", the text "Wait." and a call.
    answering: str  # The reasoning "So." and the text "Wet."
    replayed: str  # How the first of those begins when it is shown to the model again.


HARMONY = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
GEMMA = '<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:get_weather{city:<|"|>Paris<|"|>}'
SCRIPTS = {
    "channels": Script(
        f"{HARMONY}<|channel|>commentary to=functions.get_weather <|constrain|>json"
        '<|message|>{"city":"Paris"}',
        f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>final<|message|>Wet.",
        f"{HARMONY} to=functions.get_weather",
    ),
    "results_in_turn": Script(
        f"{GEMMA}<tool_call|>", "<|channel>thought\nSo.\n<channel|>Wet.", GEMMA
    ),
}


@pytest.fixture(scope="module", params=SCRIPTS)
def template(request):
    return request.param


@pytest.fixture(scope="module")
def llm(template, tmp_path_factory):
    """Its markers are special tokens, as the real models' are."""
    folder = ck.write_tiny(tmp_path_factory.mktemp(template), vocab_size=384, num_hidden_layers=1)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_special_tokens([*END_OF_TURN, *markers.ALL])
    library.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source_of(template))
    with ck.small_llm(folder, max_cache_length=2048, max_batch_tokens=128) as running:
        yield running


@pytest.fixture(scope="module")
def service(llm):
    return ScriptedService(llm)


@pytest.fixture(scope="module")
def http(service):
    with TestClient(build_app(service, "m", only_that_model=False), "http://localhost") as client:
        yield client


@pytest.fixture
def round_trip(service, template):
    """Scripts the two answers, and then checks what the model was shown for the second."""
    script = SCRIPTS[template]
    service.answers = [script.calling, script.answering]
    yield
    assert script.replayed in service.prompts[-1] and RESULT in service.prompts[-1]


@pytest.fixture(scope="module")
def client(http):
    return openai.OpenAI(base_url="http://localhost/v1", api_key="-", http_client=http)


@streamed_or_not
def test_by_chat_completions(client, round_trip, stream):
    options = {"tools": TOOLS, "reasoning_effort": "low"}
    (first,) = chat(client, stream, messages=[QUESTION], **options).choices
    (call,) = first.message.tool_calls
    assert (first.message.reasoning_content, first.message.content) == ("Hm.", "Wait.")
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == CALL["arguments"]
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    (second,) = chat(client, stream, messages=[QUESTION, first.message, result], **options).choices
    assert (second.message.reasoning_content, second.message.content) == ("So.", "Wet.")
    assert second.finish_reason == "stop"


@streamed_or_not
def test_by_responses(client, round_trip, stream):
    def respond(*items):
        request = {
            "model": "m",
            "input": items,
            "tools": FLAT_TOOLS,
            "reasoning": {"effort": "low"},
        }
        if not stream:
            return client.responses.create(**request)
        return list(client.responses.create(stream=True, **request))[-1].response

    reasoning, text, call = respond(QUESTION).output
    assert (reasoning.content[0].text, text.content[0].text) == ("Hm.", "Wait.")
    assert (call.name, json.loads(call.arguments)) == (CALL["name"], CALL["arguments"])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = respond(QUESTION, reasoning, text, call, result)
    assert (second.output[0].content[0].text, second.output_text) == ("So.", "Wet.")
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens


@streamed_or_not
def test_by_anthropics_messages(http, round_trip, stream):
    claude = anthropic.Anthropic(base_url="http://localhost", api_key="-", http_client=http)

    def answer(*turns):
        request = {"model": "m", "max_tokens": 300, "messages": turns, "tools": ANTHROPIC_TOOLS}
        if not stream:
            return claude.messages.create(thinking={"type": "adaptive"}, **request)
        with claude.messages.stream(thinking={"type": "adaptive"}, **request) as events:
            return events.get_final_message()

    first = answer(QUESTION)
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert (use.name, use.input) == (CALL["name"], CALL["arguments"])
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    replayed = {"role": "assistant", "content": first.content}
    second = answer(QUESTION, replayed, {"role": "user", "content": [result]})
    assert (second.content[0].thinking, second.content[1].text) == ("So.", "Wet.")
    assert second.stop_reason == "end_turn"


def test_by_python_with_no_script(llm):
    """The weights are random, so the grammar and a bias towards endings make the whole call."""
    ids = llm.tokenizer.encode_with_specials
    endings = ("<|channel|>", "<|end|>", "<channel|>", '<|"|>', '"', "}")
    params = SamplingParams(
        max_tokens=300, temperature=0, logit_bias={ids(each)[0]: 50 for each in endings}
    )
    named = {"type": "function", "function": {"name": "get_weather"}}
    options = {"tools": TOOLS, "tool_choice": named, "reasoning_effort": "low"}
    whole, streamed = llm.chat([QUESTION], params, **options)[0].outputs[0], Completion()
    for delta in llm.stream([QUESTION], params, **options):
        streamed.add(delta)
    for answer in (whole, streamed):
        (call,) = answer.tool_calls
        assert (answer.finish_reason, answer.text) == ("tool_calls", "")
        assert call["function"]["name"] == "get_weather"
        assert json.loads(call["function"]["arguments"]).keys() == {"city"}
