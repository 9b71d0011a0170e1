import json
import random
import re

import jsonschema
import numpy as np
import pytest

from jetllama import RequestError, SamplingParams
from jetllama.grammar.compiler import Grammars
from jetllama.grammar.spec import GrammarSpec
from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.files import open_folder
from tests import checkpoints as ck
from tests import published
from tests.tokenizer_files import LLAMA3, write_llama2


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"enum": ["red", "grün", "龘", None, 3]},
    record(address=record(city=WORD, zip={"type": "string", "pattern": "^[0-9]{5}$"})),
    {
        "anyOf": [
            record(kind={"const": "cat"}, lives={"type": "integer", "minimum": 1, "maximum": 9}),
            WORD,
        ]
    },
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}),
    record(day={"type": "string", "format": "date"}),
    {
        "$defs": {"node": {"anyOf": [{"type": "null"}, record(next={"$ref": "#/$defs/node"})]}},
        "$ref": "#/$defs/node",
    },
    {"type": "array", "prefixItems": [WORD, {"type": "null"}], "items": False, "minItems": 2},
    {
        "type": "object",
        "properties": {"a": WORD, "b": {"type": "boolean"}},
        "additionalProperties": False,
    },
]


def finished_and_valid(llm, n):
    params = [SamplingParams(json_schema=schema, n=n, seed=0, max_tokens=120) for schema in SCHEMAS]
    finished = 0
    for schema, result in zip(
        SCHEMAS, llm.chat([[{"role": "user", "content": "Give an example as JSON."}]] * 10, params)
    ):
        for output in result.outputs:
            if output.finish_reason == "stop":
                jsonschema.validate(
                    json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
                )
                finished += 1
            else:
                assert len(output.token_ids) == 120
    return finished


def test_a_hundred_sampled_answers_validate(smol):
    llm = ck.small_llm(smol, batch_size=16, dtype="bfloat16", quantize_weights=True)
    assert finished_and_valid(llm, 10) > 50  # The rest were cut, inside a number or a recursion.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("tokenizer.json", "own"),
        *(("llama2", each) for each in published.SOURCES),
        ("llama3", "own"),
    ],
)
def test_even_random_weights_obey_with_every_kind_of_tokenizer(tiny, tmp_path, kind, source):
    flags = {"portable_kernels": True, "speculative_tokens": 3}
    if kind != "tokenizer.json":
        flags = {"tokenizer_path": write_llama2(tmp_path, source) if kind == "llama2" else LLAMA3}
        tiny = ck.write_tiny(
            tmp_path / "model",
            vocab_size=32000 if kind == "llama2" else 128256,
            hidden_size=32,
            bos_token_id=None,
            eos_token_id=None,
        )
        (tiny / "tokenizer_config.json").unlink()
    llm = ck.small_llm(tiny, max_cache_length=1024, **flags)  # The prompt has the schema.
    pattern = r" ?[A-Z][a-zé]{2,6}: (🦙|[0-9]{3}){1,3}"
    assert finished_and_valid(llm, 2) > 10
    guided, free = llm.generate(
        [[5, 6], [7]], [SamplingParams(regex=pattern, n=3, max_tokens=200, seed=0), ck.greedy(20)]
    )
    assert all(
        re.fullmatch(pattern, output.text)
        for output in guided.outputs
        if output.finish_reason == "stop"
    )
    assert "stop" in {output.finish_reason for output in guided.outputs}
    assert free.token_ids == ck.oracle_greedy(tiny, [7], 20)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "nonsense"}}, "JSON schema is invalid"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "JSON schema is invalid"),
        (
            {"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}},
            "JSON schema is invalid",
        ),
        ({"json_schema": {"enum": ["x" * 70_000]}}, "the limit is 65536"),
        ({"regex": "("}, "`regex` is invalid"),
        ({"regex": "a", "ignore_eos": True}, "`ignore_eos`"),
    ],
)
def test_a_bad_grammar_fails_only_its_own_request(tiny, options, words):
    llm = ck.small_llm(tiny)
    healthy = llm.stream([5, 6], ck.greedy(10))
    tokens = list(next(healthy).token_ids)
    with pytest.raises(RequestError, match=words):
        llm.generate([5], SamplingParams(**options))
    assert tokens + [t for delta in healthy for t in delta.token_ids] == ck.oracle_greedy(
        tiny, [5, 6], 10
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_under_a_grammar_change_no_token(tiny, temperature):
    pattern = r"((ab|cd)[0-2],){12}end"
    params = SamplingParams(regex=pattern, temperature=temperature, seed=1, n=2, max_tokens=100)
    drafting = ck.small_llm(tiny, speculative_tokens=4)
    (drafted,) = drafting.generate("ab1,cd2,ab9", params)
    (plain,) = ck.small_llm(tiny).generate("ab1,cd2,ab9", params)
    assert drafted.outputs == plain.outputs
    assert all(re.fullmatch(pattern, output.text) for output in drafted.outputs)
    counts = ck.counts_of(drafting)
    assert 10 < counts["accepted_draft_tokens"] < counts["draft_tokens"]


def walks(tokenizer, count=20, **options):
    """Answers that choose at random among the tokens that the grammar allows."""
    grammar = Grammars(tokenizer).compile(
        GrammarSpec.of(options.get("json_schema"), options.get("regex"))
    )
    choose = random.Random(0).choice
    for _ in range(count):
        constraint, tokens = grammar.new_constraint(), []
        while not (tokens and constraint.advance(tokens[-1])):
            bits = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), bitorder="little")
            tokens.append(int(choose(np.flatnonzero(bits))))
        yield tokenizer.decode(tokens)


CLOSED = record(a={"type": "boolean"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"regex": r"a\x04b"}, "no token of this model"),
        ({"regex": "[ab]{3}(\x04|\x06)"}, "no token of this model"),
        ({"json_schema": {"oneOf": [{"type": "object"}, CLOSED]}}, "use `anyOf`"),
    ],
)
def test_a_grammar_with_a_dead_end_is_refused_briefly_before_it_starts(smol, options, words):
    with pytest.raises(RequestError, match=words) as caught:
        Grammars(load_tokenizer(open_folder(smol))).compile(
            GrammarSpec.of(options.get("json_schema"), options.get("regex"))
        )
    assert len(str(caught.value)) < 140


def test_near_misses_of_those_are_answered(smol):
    tokenizer = load_tokenizer(open_folder(smol))
    assert set(walks(tokenizer, regex=r"(a\x04|b/\x41)c")) == {"b/Ac"}
    spent = CLOSED | {"patternProperties": {"^(a)$": {}}}
    assert {tuple(json.loads(text)) for text in walks(tokenizer, json_schema=spent)} == {("a",)}
    schema = CLOSED | {"patternProperties": {"^[ab]$": {"type": "boolean"}}}
    answers = [json.loads(text) for text in walks(tokenizer, json_schema=schema)]
    assert {tuple(answer) for answer in answers} == {("a",), ("a", "b"), ("b", "a")}
