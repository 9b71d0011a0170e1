"""What a request may ask for. The names and defaults are vLLM's."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from jetllama.errors import Param, RequestError
from jetllama.step import PROCESSED_LOGPROBS, RAW_LOGPROBS, SamplingOptions
from jetllama.util.options import option
from jetllama.util.validation import first_invalid

MAX_N = 64
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_IDS = 1024  # The most tokens in `logit_bias`, and in `stop_token_ids`.
MAX_LOGPROBS = 20
MAX_BEAMS = 16
MAX_GRAMMAR_LENGTH = 64 << 10  # Characters of a schema or a regex.
MAX_SALT_LENGTH = 1024
_MAX_BEAM_STOP_IDS = 8  # So that enough of a row's top candidates are left to fill the beams.
_Bias = Annotated[float, Field(ge=-100, le=100)]
_NONE_MEANS_DEFAULT = {"logit_bias": {}, "stop": (), "stop_token_ids": (), "ignore_eos": False}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = option(16, "None, or too many, runs to the longest sequence.", 0)
    temperature: float = option(1.0, "0 is greedy.", 0, 1000)
    top_k: int = option(0, "0 or -1 keeps all.", -1, 2**31 - 1)
    top_p: float = option(1.0, "Keeps the likeliest tokens that add up to this.", 0, 1)
    min_p: float = option(0.0, "Keeps tokens at least this share as likely as the best.", 0, 1)
    seed: int | None = option(None, "Makes sampling repeatable.", -(2**63), 2**64)
    repetition_penalty: float = option(
        1.0, "Applies to tokens of the prompt and the answer.", 0.01, 100
    )
    presence_penalty: float = option(0.0, "Applies once to each token of the answer.", -2, 2)
    frequency_penalty: float = option(0.0, "Applies for each use of a token in the answer.", -2, 2)
    logit_bias: Mapping[int, _Bias] = option({}, "Added to logits.")
    stop: str | Sequence[str] = option(
        (), "Strings that end an answer, and are left out of its text."
    )
    stop_token_ids: Sequence[int] = option((), "Tokens that end an answer.")
    ignore_eos: bool = option(False, "Goes on past the model's own stop tokens.")
    n: int = option(1, "How many answers to give.", 1, MAX_N)
    logprobs: int | None = option(None, "Alternatives to give beside each token.", 0, MAX_LOGPROBS)
    prompt_logprobs: int | None = option(
        None, "Alternatives to give beside each prompt token.", 0, MAX_LOGPROBS
    )
    num_beams: int = option(1, "Above 1, gives the `n` best of a beam search.", 1, MAX_BEAMS)
    length_penalty: float = option(
        1.0, "A beam's score is its logprob over its length to this power.", -10, 10
    )
    json_schema: Mapping[str, Any] | None = option(
        None, "The answer is JSON that is valid under this."
    )
    regex: str | None = option(None, "The whole answer matches this.")
    cache_salt: str | None = option(None, "Only requests with the same one share cached prefixes.")
    priority: int = option(0, "Lower goes first, among those that wait.", -(2**63), 2**63)
    min_tokens: int = option(0, "No stop token or string ends an answer before this many.", 0)
    skip_special_tokens: bool = option(True, "Leaves special tokens' names out of the text.")
    include_stop_str_in_output: bool = option(False, "Keeps the stop string in the text.")
    truncate_prompt_tokens: int | None = option(
        None, "Keeps only the last this many; -1 for as many as fit.", -1
    )
    logprobs_mode: str = option(
        "raw",
        "`raw` logprobs are the model's own, and `processed` are those that a token was drawn by.",
        among=("raw", "processed"),
    )

    def __post_init__(self) -> None:
        self._normalize()
        if invalid := first_invalid(self):
            raise RequestError(Param(invalid.name), invalid.problem)
        if len(self.stop) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in self.stop):
            raise RequestError(
                Param("stop"),
                f"takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters",
            )
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name)) > MAX_IDS:
                raise RequestError(Param(name), f"takes up to {MAX_IDS} tokens")
        if self.cache_salt is not None and not 0 < len(self.cache_salt) <= MAX_SALT_LENGTH:
            raise RequestError(Param("cache_salt"), f"takes 1 to {MAX_SALT_LENGTH} characters")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(Param("min_tokens"), "can be at most", Param("max_tokens"))
        if self.truncate_prompt_tokens == 0:
            raise RequestError(Param("truncate_prompt_tokens"), "must be 1 or more, or -1")
        if self.guided:
            self._check_grammar()
        if self.num_beams > 1:
            self._check_beams()

    def _normalize(self) -> None:
        """Copies the collections, so that the caller cannot change them once they are checked."""
        change = partial(object.__setattr__, self)
        for name, default in _NONE_MEANS_DEFAULT.items():
            if getattr(self, name) is None:
                change(name, default)
        if isinstance(self.stop, str):
            change("stop", (self.stop,))
        for name in ("stop", "stop_token_ids"):
            if isinstance(getattr(self, name), Iterable):
                change(name, tuple(getattr(self, name)))
        if isinstance(self.logit_bias, Mapping | list | tuple):
            with suppress(TypeError, ValueError):  # Then it is refused, as it was given.
                change("logit_bias", dict(self.logit_bias))

    def _refuse_beside(self, feature: str, *names: str) -> None:
        """Refuses any of the named options that asks for something."""
        for name in names:
            idle = (0, -1) if name == "top_k" else (getattr(_DEFAULTS, name),)
            if getattr(self, name) not in idle:
                raise RequestError(Param(name), f"cannot be used with {feature}")

    def _check_grammar(self) -> None:
        try:
            size = len(self.regex or json.dumps(self.json_schema, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(
                "the JSON schema is not plain JSON, or is nested too deeply"
            ) from error
        if size > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"the schema or regex has {size} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
            )
        self._refuse_beside("a schema or regex", "stop_token_ids", "ignore_eos")
        if self.json_schema is not None:
            self._refuse_beside("a JSON schema", "regex")

    def _check_beams(self) -> None:
        self._refuse_beside(
            "`num_beams`",
            *("top_k", "top_p", "min_p", "logit_bias", "stop", "json_schema", "regex"),
            *("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens"),
            *("skip_special_tokens", "logprobs_mode"),
        )
        if self.temperature not in (0, 1):
            raise RequestError(Param("temperature"), "cannot be used with `num_beams`")
        if self.n > self.num_beams:
            raise RequestError(Param("n"), "can be at most `num_beams`")
        if len(self.stop_token_ids) > _MAX_BEAM_STOP_IDS:
            raise RequestError(
                Param("stop_token_ids"), f"takes up to {_MAX_BEAM_STOP_IDS} tokens with `num_beams`"
            )

    @property
    def guided(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias)

    @property
    def _logprobs_kind(self) -> int:
        return PROCESSED_LOGPROBS if self.logprobs_mode == "processed" else RAW_LOGPROBS

    def prompt_options(self) -> SamplingOptions:
        """The options for scoring the prompt. It was not drawn, so only the temperature can apply."""
        temperature = self.temperature if self.logprobs_mode == "processed" else 0
        options = SamplingOptions.sampling(temperature, top_k=0, top_p=1)
        return options._replace(logprobs=self._logprobs_kind)

    def options(self, index: int = 0) -> SamplingOptions:
        """The sampler's options for answer number `index`. Each answer has noise of its own."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        key = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
        return SamplingOptions.sampling(self.temperature, self.top_k, self.top_p)._replace(
            seed_low=int.from_bytes(key[:4]),
            seed_high=int.from_bytes(key[4:]),
            logprobs=0 if self.logprobs is None else self._logprobs_kind,
            adjusted=self.adjusts_logits,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )


_DEFAULTS = SamplingParams()
