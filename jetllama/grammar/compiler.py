"""Structured output: llguidance says which tokens keep an answer inside its schema or regex."""

import json
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import llguidance
from cachetools import LRUCache, cached

from jetllama.errors import Param, RequestError
from jetllama.grammar.constraint import Constraint, allows
from jetllama.grammar.lark import MAX_ERROR_CHARS, Rules, error_message, new_matcher
from jetllama.grammar.schema_rules import schema_rule
from jetllama.grammar.schemas import PropertyTypes, Schema, SchemaError
from jetllama.grammar.spec import GrammarSpec, ToolSchema
from jetllama.grammar.syntax import ARGUMENT_SYNTAXES, ONE_LINE_JSON, JsonSyntax
from jetllama.tokenization.tokenizer import Tokenizer, any_of

_MAY_NAME_A_CONTROL = re.compile(r"\\[xuUafv]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# A compiled grammar's memory cannot be asked for, but it grows with the time that compiling took.
_KEPT_GRAMMARS = 256
_KEPT_SECONDS = 16.0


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
            # A leading line break takes the space that the tokenizer adds, and is then cut off.
            lead = "\n" if self._tokenizer.adds_prefix_space else ""
            ids = encode(lead + data.decode())[len(encode(lead)) :]
            if b"".join(map(self.tokens.__getitem__, ids)) == data:
                return ids
        return [self.byte_ids[byte] for byte in takewhile(self.byte_ids.__contains__, data)]


class Grammar(NamedTuple):
    """A compiled schema or regex, which any number of answers may share."""

    matcher: llguidance.LLMatcher  # Never advanced: each answer takes a copy.
    first_mask: bytes
    # By tool, for the syntax in which only the schema tells "5" from 5.
    property_types: Mapping[str, PropertyTypes]

    def new_constraint(self) -> Constraint:
        return _GrammarConstraint(self)


class _GrammarConstraint:
    """The `Constraint` of one answer that follows a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self.mask = grammar.first_mask

    @cached_property
    def _matcher(self) -> llguidance.LLMatcher:
        """The grammar's matcher is copied when first needed, so that a job in the queue costs little."""
        return self._grammar.matcher.deep_copy()

    def advance(self, token: int) -> bool:
        matcher = self._matcher
        if matcher.consume_token(token) and not matcher.is_stopped():
            self.mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(
                f"the schema or regex cannot be followed further: {error_message(matcher)}"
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


def _arguments_rule(rules: Rules, tool: ToolSchema, syntax: JsonSyntax) -> str:
    """The whole schema; or else those of its parts that can be enforced; or else any object."""
    if tool.enforced:
        try:
            return schema_rule(rules, json.loads(tool.schema), syntax, strict=tool.strict)
        except SchemaError as error:
            if tool.strict:
                raise RequestError(
                    Param("tools"),
                    f"has a strict schema for {tool.name} that cannot be enforced: {error}",
                ) from None
    return schema_rule(rules, {"type": "object"}, syntax, strict=False)


def _property_types(spec: GrammarSpec) -> dict[str, PropertyTypes]:
    """Worked out here, where a trial bounds the cost, and not on the engine's thread.

    References can make that cost quadratic, so a tool that has been loosened goes without them.
    """
    if spec.argument_syntax != "tags":
        return {}
    return {
        tool.name: Schema(
            json.loads(tool.schema), strict=False, follows_references=tool.enforced
        ).property_types()
        for tool in spec.tools
    }


class Compiler:
    """Compiles schemas and regexes for one vocabulary, which takes a while to index."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._index = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.stop_ids)
        self._byte_ids = vocabulary.byte_ids

    def compile(self, spec: GrammarSpec) -> Grammar:
        try:
            matcher = new_matcher(self._index, self._lark(spec), len(spec.tools))
        except RequestError:
            raise
        except ValueError as error:
            raise spec.error(f"is invalid: {str(error)[:MAX_ERROR_CHARS]}") from error
        mask = matcher.compute_bitmask()  # The first is the slow one, and shows up some faults.
        if not matcher.is_error():
            return Grammar(matcher, mask, _property_types(spec))
        if spec.loosened() != spec:
            return self.compile(spec.loosened())
        raise spec.error(f"is invalid or too complex: {error_message(matcher)}")

    def _lark(self, spec: GrammarSpec) -> str:
        rules = Rules()
        if spec.regex is not None:
            rules.define("answer", rules.terminal(self._regex(spec.regex)))
        elif spec.schema is not None:
            schema = json.loads(spec.schema)
            rules.define("answer", schema_rule(rules, schema, ONE_LINE_JSON, strict=True))
        for number, tool in enumerate(spec.tools):
            arguments = _arguments_rule(rules, tool, ARGUMENT_SYNTAXES[spec.argument_syntax])
            rules.define(f"arguments_{number}", arguments)
        return "\n".join([spec.rules or "start: answer", *rules.lines])

    def _regex(self, regex: str) -> str:
        """Some tokenizers have no token for a few control characters. No answer may lead to one."""
        wanted = f"/{llguidance.regex_to_lark(regex)}/" if regex else '""'
        missing = "".join(f"\\x{byte:02x}" for byte in range(128) if byte not in self._byte_ids)
        if missing and _MAY_NAME_A_CONTROL.search(regex):
            return f"{wanted} & /[^{missing}]*/"
        return wanted


class _Compiled(NamedTuple):
    grammar: Grammar
    seconds: float  # The processor time that compiling took.

    def cost(self) -> float:
        return max(self.seconds, _KEPT_SECONDS / _KEPT_GRAMMARS)


class Grammars:
    """Compiles requests' grammars for one tokenizer, and remembers the latest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiler: Compiler | None = None
        recent: LRUCache[Any, _Compiled] = LRUCache(_KEPT_SECONDS, getsizeof=_Compiled.cost)
        self._recent = cached(recent, lock=threading.Lock())(self._compile)

    def compiler(self) -> Compiler:
        """The compiler, which is built at first need or at warm-up."""
        with self._lock:
            if self._compiler is None:
                self._compiler = Compiler(Vocabulary(self._tokenizer))
            return self._compiler

    def compile(self, spec: GrammarSpec, tenant: str = "") -> Grammar:
        """Releases the GIL. Tenants share no entry, or a quick return would tell of another's schema."""
        return self._recent(spec, tenant).grammar

    def _compile(self, spec: GrammarSpec, tenant: str) -> _Compiled:
        compiler = self.compiler()
        started_at = time.thread_time()
        grammar = compiler.compile(spec)
        return _Compiled(grammar, time.thread_time() - started_at)
