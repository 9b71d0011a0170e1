"""What a request may ask for. The names and defaults are vLLM's."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from jetllama.errors import RequestError
from jetllama.options import check_number
from jetllama.step import Options

MAX_N = 64
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_IDS = 1024  # In `logit_bias`, and in `stop_token_ids`.
MAX_LOGPROBS = 20
MAX_BEAMS = 16
MAX_GRAMMAR_LENGTH = 64 << 10  # Characters of a schema or a regex.
SAMPLING_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, 2**63),
    **SAMPLING_RANGES,
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "n": (Integral, 1, MAX_N),
    "num_beams": (Integral, 1, MAX_BEAMS),
    "length_penalty": (Real, -10, 10),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = 16  # None, or too many, runs to the longest sequence.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 or -1 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0  # On tokens of the prompt and the answer.
    presence_penalty: float = 0.0  # These two, on tokens of the answer.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()  # Left out of the text.
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    n: int = 1
    logprobs: int | None = None  # How many alternatives to give beside each token.
    prompt_logprobs: int | None = None
    num_beams: int = 1  # Above 1, the answers are the `n` best of a beam search.
    length_penalty: float = 1.0  # A beam's score is its logprob over length to this power.
    json_schema: Mapping[str, Any] | None = None  # The answer is JSON that is valid under this.
    regex: str | None = None  # The whole answer matches this.

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                check_number(name, getattr(self, name), *limits)
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        object.__setattr__(self, "stop", stops)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        if len(stops) > MAX_STOPS or not all(
            isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops
        ):
            raise RequestError(
                f"`stop` takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )
        if max(len(self.logit_bias), len(self.stop_token_ids)) > MAX_IDS:
            raise RequestError(
                f"`logit_bias` and `stop_token_ids` take up to {MAX_IDS} tokens each"
            )
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, Real, -100, 100)

        if self.guided:
            self._check_grammar()
        if self.num_beams > 1:
            self._check_beams()

    def _refuse_beside(self, feature: str, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value != getattr(SamplingParams, name, {}) and (name, value) != ("top_k", -1):
                raise RequestError(f"`{name}` cannot be used with {feature}")

    def _check_grammar(self) -> None:
        if not isinstance(self.json_schema, Mapping | None) or not isinstance(
            self.regex, str | None
        ):
            raise RequestError("`json_schema` must be a dict, and `regex` a string")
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
        # Each of these could end an answer before it is valid.
        self._refuse_beside("a schema or regex", "stop", "stop_token_ids", "ignore_eos")
        if self.json_schema is not None:
            self._refuse_beside("a JSON schema", "regex")

    def _check_beams(self) -> None:
        self._refuse_beside(
            "`num_beams`",
            *("top_k", "top_p", "min_p", "logit_bias", "stop", "json_schema", "regex"),
            *("repetition_penalty", "presence_penalty", "frequency_penalty"),
        )
        if self.temperature not in (0, 1):
            raise RequestError("`temperature` cannot be used with `num_beams`")
        if self.n > self.num_beams or len(self.stop_token_ids) > 8:
            raise RequestError(
                "with `num_beams`, `n` can be at most that, and `stop_token_ids` at most 8 long"
            )

    @property
    def guided(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias)

    def options(self, index: int = 0) -> Options:
        """For the request's answer number `index`, each of which has noise of its own."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        key = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
        return Options.sampling(self.temperature, self.top_k, self.top_p)._replace(
            seed_low=int.from_bytes(key[:4]),
            seed_high=int.from_bytes(key[4:]),
            logprobs=self.logprobs is not None,
            adjusted=self.adjusts_logits,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )
