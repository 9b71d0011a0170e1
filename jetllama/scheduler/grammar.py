"""Structured output: llguidance says which tokens keep an answer inside its schema or regex."""

import json
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import llguidance

from jetllama.errors import RequestError
from jetllama.scheduler.constraint import Constraint, allows
from jetllama.scheduler.params import SamplingParams
from jetllama.tokenization.tokenizer import Tokenizer

_LONGEST_COMPLAINT = 300  # Characters of llguidance's own message.
# With free whitespace, a small model can pad an answer until it runs out of tokens.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class _Vocabulary:
    """A tokenizer as llguidance wants one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        size = max([len(tokenizer.pieces), *tokenizer.stop_ids]) + 1
        pieces = [
            b"" if token in tokenizer.stop_ids else tokenizer.piece(token) for token in range(size)
        ]
        self.tokens = [piece or b"\xff<%d>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.stop_ids = sorted(tokenizer.stop_ids) or [size - 1]
        self.eos_token_id = self.stop_ids[0]
        self._tokenizer = tokenizer
        self._byte_ids = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, with no space put in front and nothing normalized."""
        encode = self._tokenizer.encode_plain
        lead = "\n" if self._tokenizer.adds_space else ""  # It takes the space, and is cut off.
        ids = encode(lead + data.decode())[len(encode(lead)) :]
        exact = b"".join(map(self.tokens.__getitem__, ids)) == data
        return ids if exact else [self._byte_ids[byte] for byte in data]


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
            raise RequestError(f"the schema or regex is too complex: {_complaint(matcher)}")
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
    return " ".join(matcher.get_error().split())[:_LONGEST_COMPLAINT]


class Grammars:
    """Compiles requests' grammars for one tokenizer, and remembers the latest."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._index: llguidance.LLTokenizer | None = None
        self._recent = lru_cache(maxsize=16)(self._compile)

    def index(self) -> llguidance.LLTokenizer:
        """The vocabulary as llguidance searches it, built at first need or at warm-up."""
        with self._lock:
            if self._index is None:
                vocabulary = _Vocabulary(self._tokenizer)
                wrapper = llguidance.TokenizerWrapper(vocabulary)
                self._index = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.stop_ids)
            return self._index

    def compile(self, params: SamplingParams) -> Grammar:
        """The grammar of a request's schema or regex. Other threads run meanwhile."""
        return self._recent(params.regex, json.dumps(params.json_schema))

    def _compile(self, regex: str | None, schema: str) -> Grammar:
        name = "the JSON schema" if regex is None else "`regex`"
        try:
            if regex is None:
                source = llguidance.LLMatcher.grammar_from_json_schema(
                    schema, overrides=_JSON_STYLE
                )
            else:
                source = llguidance.LLMatcher.grammar_from_regex(regex)
            matcher = llguidance.LLMatcher(self.index(), source, log_level=0)
        except ValueError as error:
            raise RequestError(f"{name} is invalid: {str(error)[:_LONGEST_COMPLAINT]}") from error
        mask = matcher.compute_bitmask()  # The first is the slow one, and shows up some faults.
        if matcher.is_error():
            raise RequestError(f"{name} is invalid or too complex: {_complaint(matcher)}")
        return Grammar(matcher, mask)
