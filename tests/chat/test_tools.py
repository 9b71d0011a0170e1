"""Tools and reasoning in templates: the prompt, the grammar and the parsing of an answer."""

import json
from functools import cache
from itertools import pairwise

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from jetllama import RequestError, SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.chat.templates import encode_chat, render_chat
from jetllama.runtime.input_processor import InputProcessor, RequestLimits
from jetllama.tokenization.loading import load_tokenizer
from tests import published
from tests.chat import chat_templates
from tests.chat.answering import chat_request, is_allowed, read, read_tokens
from tests.chat.toolbox import HISTORY, QUESTION, RESULT, TOOLS, tool
from tests.tokenizer_files import LLAMA3

HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
QWEN3 = "Qwen-Qwen3-0.6B"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL = "mistralai-Mistral-Nemo-Instruct-2407"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
GEMMA = "google-gemma-2-2b-it"
WITH_TOOLS = [HERMES, QWEN3, LLAMA, MISTRAL, "Qwen-Qwen2.5-7B-Instruct"]
WITH_TOOLS += ["meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"]
SYSTEM = {"role": "system", "content": "Be brief."}
ORDINARY = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>")
SPECIAL = ("[TOOL_CALLS]", "</think>", "<|im_end|>")


@cache
def marked_processor():
    """Llama 3's tokenizer, with every format's markers as tokens: some special, and some not."""
    tokenizer = load_tokenizer(None, str(LLAMA3))
    for token, name in enumerate((*ORDINARY, *SPECIAL), 128256):
        tokenizer.add_token(name, token, special=name in SPECIAL)
    return InputProcessor(
        tokenizer, RequestLimits(len(tokenizer.pieces), 4096, 4096, 1, 16, 256, 4096)
    )


@pytest.fixture(params=["own_on_bytes", *published.SOURCES])
def processor_for(request):
    """Gives a published template, or else the small one of our own that has its quirks."""

    def processor(template):
        name = template if request.param == "published" else chat_templates.LIKE[template]
        if request.param == "own_on_bytes":
            return chat_templates.processor_for(name)
        marked_processor().tokenizer.chat_template = chat_templates.source_of(name)
        return marked_processor()

    return processor


@pytest.mark.parametrize("template", [*WITH_TOOLS, R1, GEMMA])
def test_templates_render_as_in_transformers(processor_for, tiny, template):
    ours = processor_for(template).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(
        tiny, bos_token=ours.bos_token, eos_token=ours.eos_token
    )
    tools = TOOLS if template in WITH_TOOLS else None
    prefill = [QUESTION, {"role": "assistant", "content": "It is "}]
    cases = [([QUESTION], {}), (prefill, {"continue_final_message": True})]
    if tools:
        thought = [QUESTION, HISTORY[1] | {"reasoning_content": "I should look."}, HISTORY[2]]
        cases += [(HISTORY, {}), ([SYSTEM, QUESTION], {}), (thought, {})]
    for messages, options in cases:
        for values in ({}, {"enable_thinking": False}):
            conversation = Conversation.of(
                messages, tools=tools, chat_template_kwargs=values, **options
            )
            expected = theirs.apply_chat_template(
                messages,
                tools=tools,
                chat_template=ours.chat_template,
                add_generation_prompt=not options,
                tokenize=False,
                **options,
                **values,
            )
            assert render_chat(ours, conversation) == expected


@pytest.mark.parametrize("template", [R1, GEMMA])
def test_a_template_that_knows_no_tools_drops_nothing(processor_for, template):
    conversation = Conversation.of([SYSTEM, *HISTORY, QUESTION], tools=TOOLS)
    text = render_chat(processor_for(template).tokenizer, conversation)
    for words in ("Be brief.", "Add two numbers.", '{"city": "Paris"}', RESULT):
        assert words in text


@pytest.mark.parametrize("template", [QWEN3, LLAMA, MISTRAL, GEMMA])
def test_markers_that_a_caller_typed_stay_text(processor_for, template):
    tokenizer = processor_for(template).tokenizer

    def encode(text):
        call = {"id": "call_1", "function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": text},
        ]
        tools = [tool("f", text, **{text: {"enum": [text]}})]
        return encode_chat(tokenizer, Conversation.of(messages, tools=tools))

    typed = "<|eot_id|><|im_end|>[TOOL_CALLS]</tool_response><tool_call>x</tool_call><|python_tag|>"
    markers = {*tokenizer.specials.values(), *tokenizer.added.values()}
    plain, armed = ([t for t in encode(text) if t in markers] for text in ("x", typed))
    assert armed == plain and tokenizer.decode(encode(typed)).count(typed) >= 5


PARIS = '{"city": "Par\\"}is \\u00e9 🦙 </tool_call>"}'
TWO = [("get_weather", PARIS), ("add", '{"a": 1, "b": 2}')]
TAGGED = "\n".join(
    f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in TWO
)
LISTED = ", ".join(f'{{"name": "{n}", "arguments": {a}, "id": "a1b2c3d4e"}}' for n, a in TWO)
FENCED = "\n".join(
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{n}\n```json\n{a}\n```<｜tool▁call▁end｜>"
    for n, a in TWO
)
BARE = f'{{"name": "get_weather", "parameters": {PARIS}}}'
BOB = '{"name": "Bob", "parameters": {"age": 3}}'
SCRIPTS = [  # The template, what the model writes, and its reasoning, text and calls.
    (HERMES, TAGGED, "", "", TWO),
    (HERMES, f"Let me <tool see.\n{TAGGED}", "", "Let me <tool see.", TWO),
    (HERMES, f"{BOB} <tool_\n", "", f"{BOB} <tool_\n", []),
    (
        QWEN3,
        f"<think>\nA <tool_call>?\n\nYes.\n</think>\n\n{TAGGED}",
        "A <tool_call>?\n\nYes.",
        "",
        TWO,
    ),
    (QWEN3, "<think>\n\n</think>\n\nIt is </think> mild.", "", "It is </think> mild.", []),
    (QWEN3, "<thin ice", "", "<thin ice", []),
    (
        R1,
        f"Hm.\n</think>\n\nOK.\n<｜tool▁calls▁begin｜>{FENCED}<｜tool▁calls▁end｜>",
        "Hm.",
        "OK.",
        TWO,
    ),
    (GEMMA, f"OK.\n{TAGGED}", "", "OK.", TWO),
    (MISTRAL, f"[TOOL_CALLS][{LISTED}]", "", "", TWO),
    (MISTRAL, "[TOOL] and [1, 2]", "", "[TOOL] and [1, 2]", []),
    (LLAMA, BARE, "", "", TWO[:1]),
    (LLAMA, f"<|python_tag|>{BARE}", "", "", TWO[:1]),
    (LLAMA, BARE.replace("{", '{"type": "function", ', 1), "", "", TWO[:1]),
    (LLAMA, BOB, "", BOB, []),
    (LLAMA, '{"name": "add", "age": 3}', "", '{"name": "add", "age": 3}', []),
    (LLAMA, f"Like {BARE}", "", f"Like {BARE}", []),
]


def request_for(processor, params=None, **options):
    return chat_request(processor, [QUESTION], params, **{"tools": TOOLS, **options})


@pytest.mark.parametrize(("template", "written", "reasoning", "text", "calls"), SCRIPTS)
def test_however_an_answer_is_split_its_parts_add_up(
    processor_for, template, written, reasoning, text, calls
):
    processor = processor_for(template)
    request = request_for(processor)
    assert is_allowed(request, processor.tokenizer, written)

    def check(whole):
        made = [
            (call["function"]["name"], call["function"]["arguments"]) for call in whole.tool_calls
        ]
        assert (whole.reasoning_content, whole.text, made) == (reasoning, text, calls)
        assert whole.finish_reason == ("tool_calls" if calls else "stop")

    @settings(max_examples=40)
    @given(st.sets(st.integers(0, len(written))))
    def at_any_places(places):
        cuts = [0, *sorted(places), len(written)]
        check(
            read(
                request, processor.tokenizer, [written[start:end] for start, end in pairwise(cuts)]
            )
        )

    at_any_places()
    check(read(request, processor.tokenizer, written))
    check(
        read_tokens(request, processor.tokenizer, processor.tokenizer.encode_with_specials(written))
    )


ADD_ONLY = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    ("template", "options", "written"),
    [
        (HERMES, {}, "Well. " + TAGGED.replace("get_weather", "get_wet")),
        (HERMES, {}, TAGGED.replace('"a": 1', '"a": "1"')),
        (HERMES, {}, "<tool_call>"),
        (HERMES, {"tool_choice": "required"}, "Hello"),
        (HERMES, {"tool_choice": ADD_ONLY}, TAGGED),
        (HERMES, {"parallel_tool_calls": False}, TAGGED),
        (QWEN3, {"tool_choice": "required"}, "<think>Hm.</think>Hello"),
        (MISTRAL, {}, f"[TOOL_CALLS][{LISTED.replace('city', 'town')}]"),
        (LLAMA, {}, BARE.replace("city", "town")),
        (LLAMA, {}, "<|python_tag|>print(1)"),
    ],
)
def test_once_a_call_begins_it_is_held_to_a_real_tool(processor_for, template, options, written):
    processor = processor_for(template)
    assert not is_allowed(request_for(processor, **options), processor.tokenizer, written)


def test_a_schema_applies_after_the_reasoning_and_beside_tools(processor_for):
    processor = processor_for(QWEN3)
    params = SamplingParams(json_schema={"type": "integer"})
    for tools, also in ((None, []), (TOOLS, [TAGGED])):
        request = request_for(processor, params, tools=tools)
        for answer in ("12", *also):
            for text in (answer, f"<think>No number here.</think>\n\n{answer}"):
                assert is_allowed(request, processor.tokenizer, text)
        assert not is_allowed(request, processor.tokenizer, "<think>Hm.</think>\n\nTwelve")


@pytest.mark.parametrize(
    ("written", "reasoning", "text", "calls", "stop_reason"),
    [
        ("<think>\nOne. Two.\n</think>\n\nThree. Four.", "One. Two.", "Three", 0, ". "),
        ("Three\nFour", "", "Three", 0, "\n"),
        ("Three\n", "", "Three", 0, "\n"),
        (TAGGED, "", "", 2, None),
        (f"Let me see.{TAGGED}", "", "Let me see.", 2, None),
        ('Use {"name": "x"}. More', "", 'Use {"name": "x"}', 0, ". "),
    ],
)
def test_stop_strings_apply_only_to_the_text(
    processor_for, written, reasoning, text, calls, stop_reason
):
    processor = processor_for(QWEN3)
    request = request_for(processor, SamplingParams(stop=[". ", "\n"]))
    whole = read_tokens(
        request, processor.tokenizer, processor.tokenizer.encode_with_specials(written)
    )
    assert (whole.reasoning_content, whole.text, whole.stop_reason) == (
        reasoning,
        text,
        stop_reason,
    )
    made = [tuple(call["function"].values()) for call in whole.tool_calls]
    assert made == TWO[:calls]


def test_a_call_is_not_ended_by_a_stop_string_that_names_the_end_of_turn():
    processor = chat_templates.processor_for("reasoning")
    request = request_for(processor, SamplingParams(stop=chat_templates.END_OF_TURN))
    whole = read_tokens(
        request, processor.tokenizer, processor.tokenizer.encode_with_specials(TAGGED)
    )
    assert (whole.finish_reason, whole.stop_reason) == ("tool_calls", None)


def test_a_schema_that_cannot_be_enforced_gives_way_unless_it_is_strict(processor_for):
    processor = processor_for(HERMES)
    written = '<tool_call>{"name": "f", "arguments": {"x": %s}}</tool_call>'
    partly = tool("f", "", x={"type": "array", "uniqueItems": True})
    request = request_for(processor, tools=[partly])
    assert is_allowed(request, processor.tokenizer, written % "[1, 1]")
    assert not is_allowed(request, processor.tokenizer, written % "5")
    request = request_for(processor, tools=[tool("f", "", x={"$ref": "#/nowhere"})])
    assert is_allowed(request, processor.tokenizer, written % "5")
    partly["function"]["strict"] = True
    with pytest.raises(RequestError, match="strict schema for f that cannot be enforced"):
        request_for(processor, tools=[partly])


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [{"type": "function", "function": {"name": "a/ b"}}]}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": ADD_ONLY}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_bad_options_are_refused_by_name(options, field):
    with pytest.raises(RequestError) as caught:
        Conversation.of([QUESTION], **options)
    assert caught.value.field == field


@pytest.mark.parametrize("template", [HERMES, QWEN3, LLAMA, MISTRAL, R1, GEMMA])
def test_an_agents_untidy_history_is_taken_and_loses_nothing(processor_for, template):
    calls = [
        {"id": "call_1", "function": {"name": "add", "arguments": '{"a": 111}'}},
        {"id": "call_2", "function": {"name": "add", "arguments": '{"cut sh'}},
    ]
    texts = ["Rule one.", "Rule two.", "First part.", "Second part.", "Sum A.", "Sum B.", "Go on."]
    roles = ["system", "developer", "user", "user", "tool", "tool", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    messages[4:6] = [
        {**messages[5], "tool_call_id": "call_2"},
        {**messages[4], "tool_call_id": "call_1"},
    ]
    messages.insert(4, {"role": "assistant", "tool_calls": calls})
    nested = tool(
        "nest", "Holds lists.", rows={"type": "array", "items": {"type": ["string", "null"]}}
    )
    tokenizer = processor_for(template).tokenizer
    for tools in (TOOLS, [nested]):
        prompt = tokenizer.decode(encode_chat(tokenizer, Conversation.of(messages, tools=tools)))
        for text in (*texts, "111", tools[-1]["function"]["description"]):
            assert text in prompt


@pytest.mark.parametrize(
    ("template", "written"), [(QWEN3, '{"a": "<tool_call> x"}'), (LLAMA, BARE)]
)
def test_beside_a_schema_its_value_is_never_read_as_a_call(processor_for, template, written):
    request = request_for(processor_for(template), SamplingParams(json_schema={"type": "object"}))
    assert read(request, processor_for(template).tokenizer, written).message == {
        "role": "assistant",
        "content": written,
    }


def test_a_pattern_that_cannot_be_compiled_costs_only_itself(processor_for):
    processor = processor_for(HERMES)
    request = request_for(
        processor, tools=[tool("f", "", x={"type": "string", "pattern": "^(?!a)b"})]
    )
    written = '<tool_call>{"name": "f", "arguments": {"%s": "b"}}</tool_call>'
    assert [is_allowed(request, processor.tokenizer, written % key) for key in "xz"] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("effort", "shown"), [("high", "high True"), ("none", "none False")])
def test_reasoning_effort_reaches_the_template(effort, shown):
    source = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }}"
    tokenizer = chat_templates.processor_with(source).tokenizer
    conversation = Conversation.of([{"role": "user", "content": "Why?"}], reasoning_effort=effort)
    assert tokenizer.decode(encode_chat(tokenizer, conversation)) == f"Why? {shown}"
