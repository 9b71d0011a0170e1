"""In each format, a call passes the grammar and reads back as itself, in whatever pieces it comes."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jetllama.chat.tool_formats import TOOL_FORMATS, ToolFormat
from jetllama.chat.tools import MAX_TOOLS
from jetllama.grammar.constraint import allows
from jetllama.grammar.schemas import Schema
from jetllama.grammar.syntax import gemma_key
from jetllama.runtime.input_processor import InputProcessor
from jetllama.scheduler.output_processor import OutputProcessor
from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.files import open_folder
from tests.chat.answering import (
    chat_request,
    is_allowed,
    new_constraint,
    read,
    read_tokens,
    state_of,
)
from tests.chat.chat_templates import (
    END_OF_TURN,
    FORMATS,
    OWN,
    as_transformers_renders,
    processor_for,
    processor_with,
    source_of,
)
from tests.chat.toolbox import CALL, QUESTION, TOOLS, tool
from tests.grammar.instances import VALUES, objects
from tests.processes import ROOT

IDENTIFIERS = st.sampled_from(["a", "ab", "end", "file_path", "n-1"])
# These have no way to render a call, so the model alone writes them.
RENDER_NO_CALLS = ("only_asks", "ibm-granite", "no_system", "google-gemma-2", "microsoft")
TEMPLATE_OF = {form: name for name, form in reversed(OWN.items()) if form}
# These end their prompts inside the reasoning.
THINK_FIRST = ("last_system_only", "deepseek-ai", "Qwen3.5")


def test_the_manuals_example_of_a_new_format_is_found_followed_and_parsed(monkeypatch):
    (source,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    exec(source, names := {"ToolFormat": ToolFormat, "json": json})
    monkeypatch.setitem(TOOL_FORMATS, "angled", names["Angled"]())
    processor = processor_with(
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}{% endfor %}"
    )
    request = chat_request(processor, [QUESTION], tools=[tool("add", "", a={"type": "integer"})])
    written = 'So.<call>add {"a": 1}</call>'
    assert is_allowed(request, processor.tokenizer, written)
    assert not is_allowed(request, processor.tokenizer, written.replace("1", "true"))
    whole = read(request, processor.tokenizer, written)
    assert whole.text == "So."
    assert [call["function"] for call in whole.tool_calls] == [
        {"name": "add", "arguments": '{"a": 1}'}
    ]


def request_for(template, tools):
    processor = processor_for(template)
    return chat_request(processor, [QUESTION], tools=tools)


def function(name, schema):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


def has_one_reading(case, form):
    """A tag's text does not say whether it is a string, so there the schema must."""
    schema, arguments = case
    own = [schema["properties"].get(name, schema.get("additionalProperties")) for name in arguments]
    return form != "qwen3_coder" or all(isinstance(each, dict) and "type" in each for each in own)


def rendered_by(template, calls, tools):
    """What follows the generation prompt, up to the end of the turn."""
    is_r1 = FORMATS[template] == "deepseek_r1"
    tool_calls = [
        {
            "id": f"a1b2c3d4{number}",
            "type": "function",
            "function": call | ({"arguments": json.dumps(call["arguments"])} if is_r1 else {}),
        }
        for number, call in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": None if is_r1 else "", "tool_calls": tool_calls}
    plain, own = (
        as_transformers_renders(template, [QUESTION, each], tools, add_generation_prompt=False)
        for each in ({"role": "assistant", "content": "~"}, turn)
    )
    start = plain.rindex("~") - len("<|channel|>final<|message|>") * (
        FORMATS[template] == "harmony"
    )
    text = own[start:].rstrip("\n")
    return next((text.removesuffix(end) for end in END_OF_TURN if text.endswith(end)), text)


def check(template, tools, written, calls, cuts):
    request = request_for(template, tools)
    tokenizer = processor_for(template).tokenizer
    if template.startswith(THINK_FIRST):
        written = f"Hm.</think>{written}"
    assert is_allowed(request, tokenizer, written)
    places = [0, *sorted(cut % len(written) for cut in cuts), len(written)]
    for pieces in (
        [written],
        written,
        [written[start:end] for start, end in pairwise(places)],
        map(
            OutputProcessor(state_of(request, tokenizer), 0, tokenizer).decoder.push,
            tokenizer.encode_with_specials(written),
        ),
    ):
        answer = read(request, tokenizer, pieces)
        made = [call["function"] for call in answer.tool_calls]
        assert [each | {"arguments": json.loads(each["arguments"])} for each in made] == calls
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")


def has_bare_keys(value):
    """Gemma 4's template never quotes a key, even one that cannot be read back without quotes."""
    if isinstance(value, dict):
        return all(gemma_key(key) == key and has_bare_keys(each) for key, each in value.items())
    return not isinstance(value, list) or all(map(has_bare_keys, value))


def random_calls(draw, form):
    cases = objects(VALUES, IDENTIFIERS).filter(lambda case: has_one_reading(case, form))
    drawn = draw(st.lists(cases, min_size=1, max_size=2 if TOOL_FORMATS[form].separator else 1))
    names = ["get.it", "get.it_all"]
    tools = [function(name, schema) for name, (schema, _) in zip(names, drawn)]
    return tools, [{"name": name, "arguments": value} for name, (_, value) in zip(names, drawn)]


@pytest.mark.parametrize("template", [t for t in FORMATS if not t.startswith(RENDER_NO_CALLS)])
def test_a_call_that_the_template_renders_reads_back(template):
    @settings(max_examples=25)
    @given(st.data(), st.lists(st.integers(0, 999)))
    def each(data, cuts):
        tools, calls = random_calls(data.draw, FORMATS[template])
        assume(FORMATS[template] != "gemma4" or has_bare_keys(calls))
        check(template, tools, rendered_by(template, calls, TOOLS), calls, cuts)

    each()


@pytest.mark.parametrize("form", TOOL_FORMATS)
@settings(max_examples=25)
@given(data=st.data(), cuts=st.lists(st.integers(0, 999)))
def test_a_call_that_we_write_reads_back(form, data, cuts):
    tools, calls = random_calls(data.draw, form)
    check(TEMPLATE_OF[form], tools, TOOL_FORMATS[form].write(calls), calls, cuts)


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_whatever_the_grammar_allows_reads_as_valid_calls(form):
    properties = {
        "text": {"type": "string", "maxLength": 3},
        "any text": {"type": "string"},
        "choice": {"enum": ["a", 1, None]},
        "rows": {"type": "array", "items": {"type": ["boolean", "string", "object"]}},
    }
    schema = {"type": "object", "properties": properties, "required": ["choice"]}
    processor = processor_for(TEMPLATE_OF[form])
    tools = [function("f", schema)]
    request = chat_request(processor, [QUESTION], tools=tools, tool_choice="required")
    encode = processor.tokenizer.encode_with_specials
    texts = ("</think>", "\n</parameter>\n", "\\", *"\"']}):", '<|"|>', "<|end|>", "</s>")
    endings = list(map(encode, texts))
    chance = np.random.default_rng(0)
    for _ in range(40):
        constraint, tokens, planned = new_constraint(request, processor.tokenizer), [], []
        while not (tokens and constraint.advance(tokens[-1])):
            bits = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), bitorder="little")
            if not planned and chance.random() < 0.7:
                planned = list(endings[chance.integers(len(endings))])
            if not (planned and bits[planned[0]]):
                planned = [int(chance.choice(np.flatnonzero(bits)))]
            tokens.append(planned.pop(0))
        answer = read_tokens(request, processor.tokenizer, tokens)
        assert answer.finish_reason == "tool_calls"
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


TRICKY = "it's \"\\ \x00\t)], a=é"
NOTE = tool("note", "", text={"type": "string"}, size={"type": ["integer", "null"]})


@pytest.mark.parametrize(
    ("form", "written", "arguments"),
    [
        (
            "hermes",
            '<tool_call>{\n "name":"note",\n "arguments":{"size":1,"text":""}\n}</tool_call>\n',
            ("", 1),
        ),
        (
            "granite3",
            '<tool_call>[{"name": "note", "arguments": {"text": "a", "size": 1}}]',
            ("a", 1),
        ),
        (
            "pythonic",
            "<|python_start|>[note(size = None, text='\\'\\d\\x41\"\n')]<|python_end|>",
            ("'\\dA\"\n", None),
        ),
        (
            "llama3_json",
            '<|python_start|>{"name": "note", "parameters": {"text": "", "size": 1}}<|python_end|>',
            ("", 1),
        ),
        (
            "gemma4",
            f'<|tool_call>call:note{{ <|"|>text<|"|>: <|"|>{TRICKY}<|"<|"|>, size: None }}<tool_call|>',
            (f'{TRICKY}<|"', None),
        ),
        ("olmo3", "<function_calls>\nnote(text='a', size=None)\n</function_calls>", ("a", None)),
        ("pythonic", f"[note(text={TRICKY!r}, size=3)]", (TRICKY, 3)),
        ("pythonic", '[note(text="é\\n", size=null)]', ("é\n", None)),
        (
            "qwen3_coder",
            "<function=note>\n<parameter=size>\n5</parameter>\n<parameter=text>\n5\n\n</parameter>\n"
            "</function>\n</tool_call>",
            ("5\n", 5),
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=note>\n<parameter=text>\n</parameter>\n<parameter=size>\nNone\n"
            "</parameter>\n</function>\n</tool_call>",
            ("", None),
        ),
    ],
)
def test_spellings_that_models_slip_into(form, written, arguments):
    calls = [{"name": "note", "arguments": dict(zip(["text", "size"], arguments))}]
    check(TEMPLATE_OF[form], [NOTE], written, calls, cuts=[])


@pytest.mark.parametrize(
    "written", ["[1, 2]", "[notes(a=1)]", "Try [note(size=1)]", "[note](a.md)", "[note", "["]
)
def test_python_that_is_no_call_stays_text(written):
    request = request_for("pythonic", [NOTE])
    assert is_allowed(request, processor_for("pythonic").tokenizer, written)
    assert read(request, processor_for("pythonic").tokenizer, written).message == {
        "role": "assistant",
        "content": written,
    }


@pytest.mark.parametrize("form", ["pythonic", "llama3_json"])
def test_after_text_a_tag_begins_a_call(form):
    request, tokenizer = request_for(TEMPLATE_OF[form], TOOLS), processor_for("pythonic").tokenizer
    written = f"I will look.\n<|python_start|>{TOOL_FORMATS[form].write([CALL])}<|python_end|>"
    assert is_allowed(request, tokenizer, written)
    assert not is_allowed(request, tokenizer, written.replace("city", "town"))
    answer = read(request, tokenizer, written)
    assert (answer.text, answer.finish_reason) == ("I will look.", "tool_calls")
    assert json.loads(answer.tool_calls[0]["function"]["arguments"]) == CALL["arguments"]


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_the_most_tools_that_a_request_may_have_can_be_called(smol, form):
    """With a real vocabulary, whose many runs of spaces make the lexer work."""
    tokenizer = load_tokenizer(open_folder(smol))
    tokenizer.chat_template = source_of(TEMPLATE_OF[form])
    processor = InputProcessor(
        tokenizer, processor_for("pythonic").limits._replace(vocab=len(tokenizer.pieces))
    )
    tools = [tool(f"tool_{number}", "", **{f"key_{number}": {}}) for number in range(MAX_TOOLS)]
    constraint = new_constraint(chat_request(processor, [QUESTION], tools=tools), tokenizer)
    written = TOOL_FORMATS[form].write([{"name": "tool_300", "arguments": {"key_300": [1]}}])
    for token in tokenizer.encode_with_specials("</think>" * (form == "deepseek_r1") + written):
        assert allows(constraint.mask, token)
        constraint.advance(token)


def test_the_parser_reads_no_schema_and_a_loosened_tool_follows_no_reference(monkeypatch):
    """Both would be work that no trial has bounded, and the first is on the engine's thread."""
    schema = {"properties": {"a": {"type": "string"}}, "allOf": [{"$ref": "#x"}]}
    tokenizer = processor_for("parameter_tags").tokenizer
    request = request_for("parameter_tags", [function("f", schema)])
    monkeypatch.delattr(Schema, "_resolve")
    (parser,) = state_of(replace(request, grammar=request.grammar.loosened()), tokenizer).parsers
    monkeypatch.delattr(Schema, "clauses")
    written = "<function=f>\n<parameter=a>\n5\n</parameter>\n</function>\n</tool_call>"
    _, _, calls = parser.push(written, last=True)
    assert "".join(call["function"]["arguments"] for call in calls) == '{"a": "5"}'
