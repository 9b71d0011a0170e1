"""What a request may ask for. The names and defaults are vLLM's."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from jetllama.engine.sampling import Options
from jetllama.errors import RequestError

MAX_N = 64
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_IDS = 1024  # In `logit_bias`, and in `stop_token_ids`.
MAX_LOGPROBS = 20
_GREEDY_BELOW = 1e-5
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, 2**63),
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "n": (Integral, 1, MAX_N),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= number <= high:
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(
            f"`{name}` is {str(value)[:40]}; it must be {noun} from {low:g} to {high:g}"
        )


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

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias)

    def options(self, index: int = 0) -> Options:
        """For the request's answer number `index`, each of which has noise of its own."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        key = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
        sampled = self.temperature >= _GREEDY_BELOW
        return Options(
            seed_low=int.from_bytes(key[:4]),
            seed_high=int.from_bytes(key[4:]),
            top_k=max(self.top_k, 0) if sampled else 0,
            logprobs=self.logprobs is not None,
            adjusted=self.adjusts_logits,
            temperature=self.temperature if sampled else 0,
            top_p=max(self.top_p, 1e-9) if sampled else 1,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )
