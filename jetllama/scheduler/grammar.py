"""Structured output: llguidance says which tokens keep an answer inside its schema or regex."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

import llguidance

from jetllama.errors import RequestError
from jetllama.scheduler.constraint import Constraint, allows
from jetllama.scheduler.grammar_spec import GrammarSpec, ToolSchema
from jetllama.tokenization.tokenizer import Tokenizer, any_of

_LONGEST_COMPLAINT = 300  # Characters of llguidance's own message.
# With free whitespace, a small model can pad an answer until it runs out of tokens.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_QUIET = llguidance.LLParserLimits(verbose_errors=False)  # Or an error dumps the parser's state.
_MAY_NAME_A_CONTROL = re.compile(r"\\[xuUafv]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# How llguidance's messages begin, and what to say where they would mislead.
_REWORDED = {
    "oneOf constraints": "`oneOf` works only where its branches cannot overlap; use `anyOf`",
    "NoExtension": "no token of this model can continue it",
    "lexer error": "it has too many ways to match",
    "panic": "it cannot be compiled",
}


class Vocabulary:
    """A tokenizer as llguidance wants one. A copy that has been pickled spells byte by byte."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        size = max([len(tokenizer.pieces), *tokenizer.stop_ids]) + 1
        pieces = [
            b"" if token in tokenizer.stop_ids else tokenizer.piece(token) for token in range(size)
        ]
        self._markers = tokenizer.special_markers
        for name, token in self._markers.items():
            pieces[token] = name.encode()
        self.tokens = [piece or b"\xff<%d>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.stop_ids = sorted(tokenizer.stop_ids) or [size - 1]
        self.eos_token_id = self.stop_ids[0]
        self.byte_ids = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self._tokenizer: Tokenizer | None = tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokenizer": None}

    def _encode(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        if self._markers and len(parts := any_of(self._markers).split(text)) > 1:
            return self._tokenizer.encode_parts(parts)
        return self._tokenizer.encode_plain(text)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell `data`, with no space put in front and nothing normalized.

        They stop short at a byte that has no token.
        """
        if self._tokenizer is not None:
            encode = self._encode
            lead = "\n" if self._tokenizer.adds_space else ""  # It takes the space, and is cut off.
            ids = encode(lead + data.decode())[len(encode(lead)) :]
            if b"".join(map(self.tokens.__getitem__, ids)) == data:
                return ids
        return [self.byte_ids[byte] for byte in takewhile(self.byte_ids.__contains__, data)]


class Grammar(NamedTuple):
    """A compiled schema or regex, which any number of answers may share."""

    matcher: llguidance.LLMatcher  # Never advanced: each answer takes a copy.
    first_mask: bytes

    def new_constraint(self) -> Constraint:
        return _GrammarConstraint(self)


class _GrammarConstraint:
    """The `Constraint` of one answer that follows a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self.mask = grammar.first_mask

    @cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        """Copied when first needed, so that a job in the queue costs little."""
        return self._grammar.matcher.deep_copy()

    def advance(self, token: int) -> bool:
        matcher = self._matcher
        if matcher.consume_token(token) and not matcher.is_stopped():
            self.mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(
                f"the schema or regex cannot be followed further: {_complaint(matcher)}"
            )
        return matcher.is_stopped()

    def preview(self, draft: Sequence[int]) -> list[bytes]:
        if not draft or not allows(self.mask, draft[0]):
            return []
        # On a copy, since an error is for good, and the answer may never take this path.
        matcher = self._matcher.deep_copy()
        masks: list[bytes] = []
        mask = self.mask
        for token in draft:
            if not allows(mask, token) or not matcher.consume_token(token) or matcher.is_stopped():
                break
            mask = matcher.compute_bitmask()
            if matcher.is_stopped():  # Working out a mask can find the end, or an error.
                break
            masks.append(mask)
        return masks


def _complaint(matcher: llguidance.LLMatcher) -> str:
    """The matcher's error, on one short line."""
    error = " ".join(matcher.get_error().split())
    reworded = (ours for theirs, ours in _REWORDED.items() if error.startswith(theirs))
    return next(reworded, error[:_LONGEST_COMPLAINT])


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object in a schema, at any depth."""
    unvisited = [schema]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, dict):
            yield node
            unvisited += node.values()
        elif isinstance(node, list):
            unvisited += node


def _inline(schema: dict[str, Any], **options: bool) -> str:
    """A schema as the right side of a Lark rule."""
    # Models that were trained on `json.dumps` write an accented letter as an escape.
    style = _JSON_STYLE | {"json_allow_general_unicode_escapes": True} | options
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def _without_patterns(schema_json: str) -> dict[str, Any]:
    """llguidance lacks some of what a regex may have, such as a look ahead."""
    schema: dict[str, Any] = json.loads(schema_json)
    for node in subschemas(schema):
        if isinstance(node.get("pattern"), str):
            del node["pattern"]
    return schema


class Compiler:
    """Compiles schemas and regexes for one vocabulary, which takes a while to index."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._index = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.stop_ids)
        self._byte_ids = vocabulary.byte_ids

    def compile(self, spec: GrammarSpec) -> Grammar:
        try:
            if spec.rules is not None:
                matcher = self._from_rules(spec)
            elif spec.regex is not None:
                matcher = self._from_regex(spec.regex)
            else:
                matcher = self._from_schema(str(spec.schema))
        except RequestError:
            raise
        except ValueError as error:
            raise RequestError(
                f"{spec.noun} is invalid: {str(error)[:_LONGEST_COMPLAINT]}"
            ) from error
        mask = matcher.compute_bitmask()  # The first is the slow one, and shows up some faults.
        if matcher.is_error():
            raise RequestError(f"{spec.noun} is invalid or too complex: {_complaint(matcher)}")
        if spec.schema is not None:
            for node in subschemas(json.loads(spec.schema)):
                self._refuse_spent_patterns(node)
        return Grammar(matcher, mask)

    def _from_rules(self, spec: GrammarSpec) -> llguidance.LLMatcher:
        lines = [str(spec.rules)]
        if spec.regex is not None:
            lines.append(f"answer: /{llguidance.regex_to_lark(spec.regex)}/")
        elif spec.schema is not None:
            lines.append(f"answer: {_inline(json.loads(spec.schema))}")
        lines += [f"arguments_{n}: {self._arguments(tool)}" for n, tool in enumerate(spec.tools)]
        return self._matcher("\n".join(lines))

    def _arguments(self, tool: ToolSchema) -> str:
        """The whole schema; or else those of its rules that can be compiled; or else any object."""
        schema = json.loads(tool.schema)
        loosely = partial(_inline, lenient=True, coerce_one_of=True)
        for rule in (_inline(schema), loosely(schema), loosely(_without_patterns(tool.schema))):
            matcher = self._matcher(f"start: {rule}")
            try:
                if matcher.is_error():
                    raise RequestError(_complaint(matcher))
                for node in subschemas(schema):
                    self._refuse_spent_patterns(node)
            except RequestError as error:
                if tool.strict:
                    raise RequestError(
                        f"`tools` has a strict schema for {tool.name} that cannot be enforced: {error}"
                    ) from None
                continue
            return rule
        return _inline({"type": "object"})

    def _matcher(self, source: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._index, source, log_level=0, limits=_QUIET)

    def _from_schema(self, schema: str) -> llguidance.LLMatcher:
        return self._matcher(
            llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_STYLE)
        )

    def _from_regex(self, regex: str) -> llguidance.LLMatcher:
        """Some tokenizers have no token for a few control characters. No answer may lead to one."""
        missing = "".join(f"\\x{byte:02x}" for byte in range(128) if byte not in self._byte_ids)
        if not (missing and _MAY_NAME_A_CONTROL.search(regex)):
            return self._matcher(llguidance.LLMatcher.grammar_from_regex(regex))
        wanted = llguidance.regex_to_lark(regex)
        return self._matcher(f"start: TEXT\nTEXT: /{wanted}/ & /[^{missing}]*/")

    def _refuse_spent_patterns(self, node: dict[str, Any]) -> None:
        """Refuses a closed object whose patterns match only names that it lists.

        llguidance would allow a comma after the last property, and then find no name to follow it.
        """
        patterns, names = node.get("patternProperties"), node.get("properties")
        if not (isinstance(patterns, dict) and isinstance(names, dict) and patterns and names):
            return
        if node.get("additionalProperties") is not False:
            return
        only_by_pattern = {
            "type": "object",
            "properties": dict.fromkeys(names, False),
            "patternProperties": dict.fromkeys(patterns, True),
            "additionalProperties": False,
        }
        probe = self._from_schema(json.dumps(only_by_pattern))
        opening = [self._byte_ids[byte] for byte in b'{"' if byte in self._byte_ids]
        if not probe.is_error() and probe.validate_tokens(opening) < len(opening):
            raise RequestError(
                "the JSON schema is invalid: its `patternProperties` match only names that are in "
                "`properties`; move their rules there"
            )


class Grammars:
    """Compiles requests' grammars for one tokenizer, and remembers the latest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiler: Compiler | None = None
        self._recent = lru_cache(maxsize=16)(self._compile)

    def compiler(self) -> Compiler:
        """Built at first need, or at warm-up."""
        with self._lock:
            if self._compiler is None:
                self._compiler = Compiler(Vocabulary(self._tokenizer))
            return self._compiler

    def compile(self, spec: GrammarSpec) -> Grammar:
        """Other threads run meanwhile."""
        return self._recent(spec)

    def _compile(self, spec: GrammarSpec) -> Grammar:
        return self.compiler().compile(spec)
