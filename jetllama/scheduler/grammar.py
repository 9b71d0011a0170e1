"""Structured output: llguidance says which tokens keep an answer inside its schema or regex."""

import json
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import llguidance

from jetllama.errors import RequestError
from jetllama.scheduler.params import SamplingParams
from jetllama.tokenization.tokenizer import Tokenizer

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
        encode, lead = self._tokenizer.encode_plain, "\n" * self._tokenizer.adds_space
        ids = encode(lead + data.decode())[len(encode(lead)) :]
        exact = b"".join(map(self.tokens.__getitem__, ids)) == data
        return ids if exact else [self._byte_ids[byte] for byte in data]


class Grammar(NamedTuple):
    matcher: llguidance.LLMatcher  # Never advanced: each answer takes a copy.
    first_mask: bytes


def complaint(matcher: llguidance.LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._index: llguidance.LLTokenizer | None = None
        self._recent = lru_cache(maxsize=16)(self._compile)

    def index(self) -> llguidance.LLTokenizer:
        """Built when first needed, or at a server's warm-up."""
        with self._lock:
            if self._index is None:
                vocabulary = _Vocabulary(self._tokenizer)
                wrapper = llguidance.TokenizerWrapper(vocabulary)
                self._index = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.stop_ids)
            return self._index

    def compile(self, params: SamplingParams) -> Grammar:
        """llguidance lets other threads run meanwhile."""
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
            raise RequestError(f"{name} is invalid: {str(error)[:300]}") from error
        mask = matcher.compute_bitmask()  # The first is the slow one, and shows up some faults.
        if matcher.is_error():
            raise RequestError(f"{name} is invalid or too complex: {complaint(matcher)}")
        return Grammar(matcher, mask)
