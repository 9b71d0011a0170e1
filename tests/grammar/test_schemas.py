"""A schema's grammar takes every valid instance, and leads only to valid ones."""

import json
import random
from functools import cache
from itertools import permutations
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetllama import RequestError
from jetllama.grammar.compiler import Compiler, Grammars, Vocabulary
from jetllama.grammar.constraint import allows
from jetllama.grammar.spec import GrammarSpec, ToolSchema
from jetllama.tokenization.tokenizer import ByteTokenizer
from tests.grammar.instances import VALUES, objects

END = 256
STRING = {"type": "string"}


def byte_tokenizer():
    tokenizer = ByteTokenizer(END)
    tokenizer.stop_ids = frozenset([END])
    return tokenizer


@cache
def compiler():
    return Compiler(Vocabulary(byte_tokenizer()))


def for_answer(schema):
    return compiler().compile(GrammarSpec(schema=json.dumps(schema)))


def for_tool(schema, *, strict=False):
    tools = (ToolSchema("f", json.dumps(schema), strict),)
    return compiler().compile(GrammarSpec(rules="start: arguments_0", tools=tools))


def takes(grammar, value):
    constraint = grammar.new_constraint()
    data = (value if isinstance(value, str) else json.dumps(value)).encode()
    for count, byte in enumerate(data, 1):
        if not allows(constraint.mask, byte):
            return False
        if constraint.advance(byte):
            return count == len(data)
    return allows(constraint.mask, END)


def walk(grammar, seed):
    """A random answer, which leans towards ending what it has begun. None if it runs on."""
    chance = random.Random(seed)
    constraint, tokens = grammar.new_constraint(), []
    while not (tokens and constraint.advance(tokens[-1])):
        bits = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        closing = [token for token in allowed if token in (END, *b'"]},')]
        tokens.append(chance.choice(closing if closing and chance.random() < 0.5 else allowed))
        if len(tokens) > 600:
            return None
    return bytes(token for token in tokens if token != END).decode()


@settings(max_examples=300)
@given(VALUES, st.booleans(), st.sampled_from([(", ", ": "), (",", ":")]))
def test_any_valid_answer_passes_with_its_keys_in_any_order(case, only_ascii, separators):
    schema, value = case
    jsonschema.Draft202012Validator(schema).validate(value)
    text = json.dumps(value, ensure_ascii=only_ascii, separators=separators)
    assert takes(for_answer(schema), text)


@settings(max_examples=200)
@given(objects(VALUES), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_any_valid_arguments_pass_however_they_are_laid_out(case, indent, strict):
    schema, value = case
    jsonschema.Draft202012Validator(schema).validate(value)
    assert takes(for_tool(schema, strict=strict), json.dumps(value, indent=indent))


@settings(max_examples=200)
@given(VALUES, st.integers(0, 99))
def test_whatever_passes_is_valid(case, seed):
    schema, _ = case
    if (text := walk(for_answer(schema), seed)) is not None:
        pairs = []
        value = json.loads(text, object_pairs_hook=lambda each: pairs.append(each) or dict(each))
        # A key that a schema does not list may repeat, and then counts twice towards a bound.
        if all(len(dict(each)) == len(each) for each in pairs) or "minProp" not in str(schema):
            jsonschema.Draft202012Validator(schema).validate(value)


def test_each_listed_key_comes_once_and_no_other_comes_unless_the_schema_says():
    schema = {"type": "object", "properties": {"end": STRING, "start": STRING}, "required": ["end"]}
    grammar = for_tool(schema)
    assert takes(grammar, '{"start": "1", "end": "2"}') and takes(grammar, {"end": "2"})
    for wrong in ('{"end": "1", "end": "2"}', {"start": "1"}, {}, {"end": "1", "end ": "2"}):
        assert not takes(grammar, wrong)
    opened = for_tool(schema | {"additionalProperties": True})
    assert takes(opened, {"more": 1, "end": "2"}) and not takes(opened, {"end": 2})


@pytest.mark.parametrize("required", [0, 3, 64, 70])
def test_an_object_may_list_more_keys_than_there_are_bits(required):
    names = [f"key{number}" for number in range(80)]
    properties = {name: {"type": "null"} for name in names}
    grammar = for_answer({"properties": properties, "required": names[:required]})
    assert takes(grammar, dict.fromkeys(names))
    assert takes(grammar, dict.fromkeys(reversed(names))) == (required <= 64)
    for missing in names[:required:9]:
        assert not takes(grammar, dict.fromkeys(name for name in names if name != missing))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Pet"] = []


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize("names_its_tag", [True, False])
def test_a_union_told_apart_by_a_tag_with_a_default_is_served(names_its_tag):
    adapter = pydantic.TypeAdapter(Pet)
    text = json.dumps(adapter.json_schema())
    schema = json.loads(text if names_its_tag else text.replace("discriminator", "remark"))
    for grammar in (for_answer(schema), for_tool(schema, strict=True)):
        assert takes(grammar, {"friends": [{"lives": 1, "kind": "cat"}], "kind": "dog"})
        assert not takes(grammar, {"lives": 1, "kind": "dog"})
        for seed in range(10):
            adapter.validate_json(walk(grammar, seed))


def test_a_schema_may_refer_to_itself_and_add_to_what_it_refers_to():
    node = {
        "type": "object",
        "properties": {"next": {"$ref": "#/definitions/a~1node"}, "n": STRING},
    }
    schema = {"definitions": {"a/node": node}, "$ref": "#/definitions/a~1node", "required": ["n"]}
    grammar = for_answer(schema)
    for pairs in permutations([("n", "x"), ("next", {"next": {}})]):
        assert takes(grammar, dict(pairs))
    assert not takes(grammar, {"next": {"n": "x"}})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            {"exclusiveMinimum": 0, "maximum": 2.5e-5},
            ["1e-6", "2.5E-05"],
            ["2.6e-5", "1e-4", "-1e-6"],
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, ["2", "1.5e0"], ["1", "1e0"]),
        ({"type": "string", "nullable": True}, ["null", '"a\\/b"'], ['"\\ud83e"']),
        ({"type": "string", "format": "file-path"}, ['"a"'], ["1"]),
        ({"items": [STRING], "additionalItems": False}, ['["a"]'], ['["a", "b"]', "[1]"]),
        ({"enum": [1, True, "a", "abc"], "maxLength": 2}, ["1", "1.0", "true", '"a"'], ['"abc"']),
        ({"oneOf": [{"type": "integer", "maximum": 0}, STRING]}, ["-1", '"a"'], ["1"]),
        (
            {"properties": {"a": {}}, "patternProperties": {"^a|b$": {"type": "null"}}},
            ['{"xb": null, "a": null}'],
            ['{"a": 1}', '{"bx": null}'],
        ),
    ],
)
def test_spellings_that_people_use(schema, valid, invalid):
    grammar = for_answer(schema)
    assert [text for text in valid + invalid if takes(grammar, text)] == valid


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "dict"},
        {"required": True},
        {"minimum": True},
        {"properties": [1]},
        {"anyOf": [5]},
        {"$ref": "http://127.0.0.1:1/schema"},
        {"not": STRING},
        {"patternProperties": {"(?=a)": STRING}, "additionalProperties": False},
    ],
)
def test_what_cannot_be_enforced_costs_only_itself_unless_the_tool_is_strict(odd):
    schema = {"type": "object", "properties": {"odd": odd, "n": {"type": "integer"}}}
    grammar = for_tool(schema)
    assert takes(grammar, {"odd": {"a": "b"}, "n": 1}) and not takes(grammar, {"n": "1"})
    with pytest.raises(RequestError, match="strict schema for f that cannot be enforced"):
        for_tool(schema, strict=True)


def test_twenty_sets_of_tools_in_rotation_are_compiled_once_each():
    grammars = Grammars(byte_tokenizer())
    specs = [GrammarSpec(schema=json.dumps({"const": number})) for number in range(20)]
    first = list(map(grammars.compile, specs))
    assert all(grammars.compile(spec) is grammar for spec, grammar in zip(specs, first))
