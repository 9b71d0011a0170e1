"""Reasoning that is not in `<think>` tags: harmony's channels, Gemma 4's, and Mistral's markers."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetllama import SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.chat.templates import encode_chat, profile_of, render_chat
from jetllama.scheduler.output_processor import OutputProcessor
from tests.chat.answering import (
    chat_request,
    is_allowed,
    new_constraint,
    read,
    read_tokens,
    state_of,
)
from tests.chat.chat_templates import FORMATS, as_transformers_renders, at_hand, processor_for
from tests.chat.toolbox import HISTORY, QUESTION, RESULT, TOOLS

TEMPLATES = {  # Our own, and then the published.
    "harmony": at_hand("channels", "openai-gpt-oss-120b"),
    "gemma4": at_hand("results_in_turn", "google-gemma-4-31B-it"),
    "mistral": at_hand("thinking_parts", "mistralai-Ministral-3-14B-Reasoning-2512"),
    "think": at_hand(
        *("reasoning", "last_system_only", "ibm-granite-granite-3.3-2B-Instruct"),
        *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
    ),
}
harmony = pytest.mark.parametrize("template", TEMPLATES["harmony"])
gemma = pytest.mark.parametrize("template", TEMPLATES["gemma4"])

NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PARIS = '{"city": "Paris"}'
TO = " to=functions.get_weather"
CALL = f"<|channel|>commentary{TO} <|constrain|>json<|message|>{PARIS}"
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
GEMMA_CALL = '<|tool_call>call:get_weather{city:<|"|>Paris<|"|>}<tool_call|>'
ODD = json.dumps({"city": f"{NEXT}{FINAL}<channel|>"})

WITH_TOOLS = {"tools": TOOLS}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}}
SCHEMA = {"params": SamplingParams(json_schema={"type": "object"})}
PREFILLED = {
    "messages": [QUESTION, {"role": "assistant", "content": "It is"}],
    "continue_final_message": True,
}


def for_each_template(cases):
    return [(each, *case) for form in cases for case in cases[form] for each in TEMPLATES[form]]


def request_for(template, options):
    options = {"messages": [QUESTION], "reasoning_effort": "low", **options}
    return chat_request(processor_for(template), **options)


@pytest.mark.parametrize("template", FORMATS)
def test_a_template_s_format_of_reasoning_is_found(template):
    form = profile_of(processor_for(template).tokenizer, with_tools=True).reasoning_format
    expected = next((name for name in TEMPLATES if template in TEMPLATES[name]), None)
    assert (form and form.name) == expected


ANSWERS = {  # The request, what the model writes, and its reasoning, text and calls' arguments.
    "harmony": [
        ({}, f"{ANALYSIS}{FINAL}Mild.", "Hm.", "Mild.", []),
        ({}, f"{FINAL}a <b <|", "", "a <b <|", []),
        ({}, f"{ANALYSIS}{ANALYSIS}{FINAL}Mild.<|end|>", "Hm.\n\nHm.", "Mild.", []),
        ({}, f"<|channel|>commentary to=assistant{ANALYSIS}{FINAL}Mild.", "Hm.", "Mild.", []),
        ({}, f"{ANALYSIS}<|channel|>analysis to=python code<|message|>1", "Hm.\n\n1", "", []),
        ({}, f"{ANALYSIS}<|channel|>fin", "Hm.", "", []),
        ({}, "No header.", "", "No header.", []),
        (WITH_TOOLS, f"{ANALYSIS}{FINAL}Send it{TO} now.", "Hm.", f"Send it{TO} now.", []),
        (WITH_TOOLS, f"{ANALYSIS}{PREAMBLE}{FINAL}Mild.", "Hm.", "One moment.\n\nMild.", []),
        (WITH_TOOLS, ANALYSIS + CALL, "Hm.", "", [PARIS]),
        (WITH_TOOLS, ANALYSIS + PREAMBLE + CALL, "Hm.", "One moment.", [PARIS]),
        (
            WITH_TOOLS,
            f"{ANALYSIS}{TO}<|channel|>commentary json<|message|>{PARIS}",
            "Hm.",
            "",
            [PARIS],
        ),
        (
            WITH_TOOLS,
            f"{TO}<|channel|>commentary <|constrain|>json<|message|>{PARIS}",
            "",
            "",
            [PARIS],
        ),
        (WITH_TOOLS, f"<|channel|>analysis{TO}<|message|>{ODD}", "", "", [ODD]),
        (REQUIRED, ANALYSIS + CALL, "Hm.", "", [PARIS]),
        (SCHEMA, f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{ODD}", "Hm.", ODD, []),
        (SCHEMA | WITH_TOOLS, f"{ANALYSIS}{FINAL}{PARIS}", "Hm.", PARIS, []),
        (SCHEMA | WITH_TOOLS, ANALYSIS + CALL, "Hm.", "", [PARIS]),
        (PREFILLED | WITH_TOOLS, " mild.", "", " mild.", []),
        (PREFILLED | REQUIRED, NEXT + CALL, "", "", [PARIS]),
    ],
    "gemma4": [
        ({}, f"{THOUGHT}Mild.\n", "Hm.", "Mild.\n", []),
        ({"reasoning_effort": "none"}, "Mild.<|channel>thought\n<channel|>", "", "Mild.", []),
        (WITH_TOOLS, f"{THOUGHT}Wait.{GEMMA_CALL}{GEMMA_CALL}", "Hm.", "Wait.", [PARIS, PARIS]),
        (WITH_TOOLS, f"<|channel>thought\nHm.{GEMMA_CALL}", "Hm.", "", [PARIS]),
        (WITH_TOOLS | {"messages": HISTORY}, f"{THOUGHT}Wet.", "Hm.", "Wet.", []),
        (REQUIRED, THOUGHT + GEMMA_CALL, "Hm.", "", [PARIS]),
        (SCHEMA, THOUGHT + ODD, "Hm.", ODD, []),
        (SCHEMA | WITH_TOOLS, ODD, "", ODD, []),
        (SCHEMA | WITH_TOOLS, THOUGHT + GEMMA_CALL, "Hm.", "", [PARIS]),
    ],
    "mistral": [
        ({}, "[THINK]Hm.[/THINK]Mild.", "Hm.", "Mild.", []),
        (WITH_TOOLS, "[THIN] ice", "", "[THIN] ice", []),
        (REQUIRED, f"[THINK]Hm.[/THINK][TOOL_CALLS]get_weather[ARGS]{PARIS}", "Hm.", "", [PARIS]),
        (SCHEMA, f"[THINK]Hm.[/THINK]{PARIS}", "Hm.", PARIS, []),
    ],
}


@pytest.mark.parametrize(
    ("template", "options", "written", "reasoning", "text", "calls"), for_each_template(ANSWERS)
)
def test_however_an_answer_is_split_its_parts_add_up(
    template, options, written, reasoning, text, calls
):
    request, tokenizer = request_for(template, options), processor_for(template).tokenizer
    assert request.grammar is None or is_allowed(request, tokenizer, written)

    def check(whole):
        made = [call["function"] for call in whole.tool_calls]
        assert made == [{"name": "get_weather", "arguments": each} for each in calls]
        assert (whole.reasoning_content, whole.text) == (reasoning, text)
        assert whole.finish_reason == ("tool_calls" if calls else "stop")

    @settings(max_examples=10)
    @given(st.sets(st.integers(0, len(written))))
    def at_any_places(places):
        cuts = [0, *sorted(places), len(written)]
        check(read(request, tokenizer, [written[start:end] for start, end in pairwise(cuts)]))

    at_any_places()
    check(read(request, tokenizer, written))
    check(read_tokens(request, tokenizer, tokenizer.encode_with_specials(written)))


REFUSED = {
    "harmony": [
        (WITH_TOOLS, "<|channel|>analysis<|message|>Hm."),
        (WITH_TOOLS, CALL.replace("get_weather", "get_wet")),
        (WITH_TOOLS, CALL.replace("city", "town")),
        (WITH_TOOLS, CALL.replace("functions.get_weather", "browser.search")),
        (WITH_TOOLS, f"{FINAL}Mild.{CALL}"),
        (REQUIRED, f"{ANALYSIS}{FINAL}Mild."),
        (REQUIRED, ANALYSIS + ANALYSIS + CALL),
        (NAMED, ANALYSIS + CALL),
        (SCHEMA, f"{ANALYSIS}{FINAL}Mild."),
        (SCHEMA, PARIS),
        (SCHEMA | WITH_TOOLS, f"{PREAMBLE}{FINAL}{PARIS}"),
    ],
    "gemma4": [
        (WITH_TOOLS, GEMMA_CALL.replace('<|"|>', '"')),
        (WITH_TOOLS, "<|channel>thought\n" + GEMMA_CALL.replace("city", "town")),
        (REQUIRED, f"{THOUGHT}Mild."),
        (REQUIRED, f"<|channel>thought\n<|tool_call>x<channel|>{GEMMA_CALL}"),
        (NAMED, GEMMA_CALL),
        (SCHEMA, f"{THOUGHT}Mild."),
        (SCHEMA | {"reasoning_effort": "none"}, THOUGHT + PARIS),
    ],
    "mistral": [(SCHEMA, "[THINK]Hm.[/THINK]Mild."), (WITH_TOOLS, "[THINK]Hm.")],
}


@pytest.mark.parametrize(("template", "options", "written"), for_each_template(REFUSED))
def test_the_grammar_holds_what_follows_the_reasoning(template, options, written):
    assert not is_allowed(
        request_for(template, options), processor_for(template).tokenizer, written
    )


@pytest.mark.parametrize("template", ["channels", "results_in_turn"])
def test_whatever_the_grammar_allows_beside_a_schema_is_its_value_or_a_call(template):
    """Markers are drawn often, so that they land in thoughts and in strings."""
    params = SamplingParams(json_schema={"type": "string"})
    request = request_for(template, {"params": params, "tools": TOOLS[:1]})
    tokenizer = processor_for(template).tokenizer
    weights = np.ones(len(tokenizer.pieces))
    weights[[*tokenizer.specials.values(), *b'"}']] = 40
    chance = np.random.default_rng(0)
    endings = set()
    for _ in range(60):
        constraint, tokens = new_constraint(request, tokenizer), []
        while not (tokens and (tokens[-1] in tokenizer.stop_ids or constraint.advance(tokens[-1]))):
            bits = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), bitorder="little")
            odds = weights * bits[: len(weights)]
            tokens.append(int(chance.choice(len(odds), p=odds / odds.sum())))
        answer = read_tokens(request, tokenizer, tokens)
        endings.add(answer.finish_reason)
        for call in answer.tool_calls:
            assert not answer.text and json.loads(call["function"]["arguments"]).keys() == {"city"}
        assert answer.tool_calls or isinstance(json.loads(answer.text), str)
    assert endings == {"stop", "tool_calls"}


def test_reasoning_streams_as_it_comes_and_is_counted():
    request, tokenizer = request_for("channels", {}), processor_for("channels").tokenizer
    output = OutputProcessor(state_of(request, tokenizer), 0, tokenizer)
    tokens = tokenizer.encode_with_specials(f"{ANALYSIS}{FINAL}Dry")
    deltas = [output.push([token]) for token in tokens]
    assert [each.reasoning_content for each in deltas if each.reasoning_content] == [*"Hm."]
    assert [(each.text, each.reasoning_tokens) for each in deltas[-3:]] == [(c, 0) for c in "Dry"]
    assert all(each.reasoning_tokens for each in deltas if each.reasoning_content)


def rendered(template, messages, **options):
    conversation = Conversation.of(messages, tools=TOOLS, **options)
    return render_chat(processor_for(template).tokenizer, conversation)


def history(**fields):
    return [QUESTION, HISTORY[1] | fields, HISTORY[2]]


@harmony
def test_harmony_is_shown_its_reasoning_until_it_has_answered(template):
    later = [{"role": "assistant", "content": "Wet."}, QUESTION]
    for after, is_shown in (([], True), (later, False)):
        ours = rendered(template, history(reasoning_content="Hm.") + after)
        assert ours == as_transformers_renders(template, history(thinking="Hm.") + after, TOOLS)
        assert (ANALYSIS in ours) == is_shown


@harmony
def test_harmony_is_shown_text_beside_a_call_as_a_preamble(template):
    text = rendered(template, history(reasoning_content="Hm.", content="One moment."))
    assert text.endswith(
        f"<|start|>assistant{ANALYSIS}{PREAMBLE}{TO}<|channel|>commentary json<|message|>{PARIS}"
        "<|call|><|start|>functions.get_weather to=assistant<|channel|>commentary"
        f'<|message|>"{RESULT}"{NEXT}'
    )


@harmony
@pytest.mark.parametrize(
    ("asked", "shown"), [("none", "low"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_harmony_is_given_the_nearest_effort_that_it_knows(template, asked, shown):
    expected = as_transformers_renders(template, [QUESTION], TOOLS, reasoning_effort=shown)
    assert f": {shown}" in expected
    assert rendered(template, [QUESTION], reasoning_effort=asked) == expected


@gemma
def test_gemma_is_shown_its_turn_in_the_order_that_it_wrote_it(template):
    text = rendered(template, history(reasoning_content="Hm.", content="Wait."))
    assert f"<|turn>model\n{THOUGHT}Wait.{GEMMA_CALL}<|tool_response>" in text
    assert text.endswith("<tool_response|>")


@pytest.mark.parametrize("template", TEMPLATES["mistral"])
def test_mistral_is_shown_its_reasoning_and_never_a_turn_that_it_refuses(template):
    text = rendered(template, [*history(reasoning_content="Hm."), QUESTION])
    assert "[/INST][THINK]Hm.[/THINK][TOOL_CALLS]get_weather" in text
    assert text.endswith(f"[/TOOL_RESULTS] </s>[INST]{QUESTION['content']}[/INST]")


@pytest.mark.parametrize("template", [*TEMPLATES["harmony"], *TEMPLATES["gemma4"]])
def test_channels_that_a_caller_typed_stay_text(template):
    tokenizer = processor_for(template).tokenizer

    def special_tokens(text):
        messages = history(reasoning_content=text, content=text)
        messages[2] = messages[2] | {"content": text}
        ids = encode_chat(tokenizer, Conversation.of(messages, tools=TOOLS))
        assert tokenizer.decode(ids).count("Mild.") == 3
        return [token for token in ids if token in tokenizer.specials.values()]

    assert special_tokens(f"{ANALYSIS}{FINAL}{THOUGHT}{GEMMA_CALL}Mild.") == special_tokens("Mild.")
