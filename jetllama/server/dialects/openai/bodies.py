"""The fields that OpenAI's chat and completions requests have in common."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from jetllama.api.params import MAX_IDS, SamplingParams
from jetllama.errors import RequestError
from jetllama.server.dialects.bodies import MISSPELT, Body, FailFastList, LenientInt
from jetllama.server.dialects.fields import (
    HARMLESS,
    IN_REQUESTS,
    UnsupportedFields,
    meant_by,
    note_ignored,
    unsupported_fields,
)

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # The keys of a JSON object are strings.
_MAX_FIELDS = 100
_NO_LIMIT = -1  # llama.cpp's way to write it in `max_tokens`.
_SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams))


class OpenAIBody(Body):
    """An object in a request. Its nulls count as absent, and `fields.py` says what else does."""

    unsupported: ClassVar[UnsupportedFields] = {}

    @classmethod
    @cache
    def _field_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        # Pydantic makes an error for each bad entry of a dict, so their number is bounded first.
        bias = body.get("logit_bias")
        if len(body) > _MAX_FIELDS or (isinstance(bias, dict) and len(bias) > MAX_IDS):
            raise ValueError(
                f"it has over {_MAX_FIELDS} fields, or `logit_bias` over {MAX_IDS} tokens"
            )
        own = cls._field_names()
        return {
            name: value
            for name, value in body.items()
            if value is not None and (name in own or not cls._ignores(name, body))
        }

    @classmethod
    def _ignores(cls, name: str, body: dict[str, Any]) -> bool:
        """For a field that this object lacks. One that is not ignored is then refused."""
        if name in HARMLESS or (name == "best_of" and body[name] == body.get("n")):
            return True
        if name in cls.unsupported:
            return body[name] in cls.unsupported[name]
        if meant := meant_by(name, cls._field_names()):
            context = {"name": name, "meant": meant}
            raise PydanticCustomError(MISSPELT, "did you mean `{meant}`?", context)
        note_ignored("field", name)
        return True


class BasicSampling(OpenAIBody):
    """The few sampling fields that Responses and Messages take."""

    unsupported = IN_REQUESTS

    temperature: float | None = None
    top_p: float | None = None
    top_k: LenientInt | None = None
    seed: LenientInt | None = None
    cache_salt: str | None = None
    priority: LenientInt | None = None

    def sampling_over(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments for `SamplingParams`: the fields that were given, and otherwise `defaults`."""
        given = self.model_dump(include=set(_SAMPLING_FIELDS), exclude_none=True)
        is_beam_search = given.get("num_beams", 1) != 1  # Which does not sample.
        return given if is_beam_search else {**defaults, **given}


class StreamOptions(OpenAIBody):
    include_usage: bool = False


class NamedSchema(OpenAIBody):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # Always so.
    content: dict[str, Any] = Field(default={}, alias="schema")

    def described(self) -> dict[str, Any]:
        """The schema, with the description that came beside it, which is meant for the model."""
        return (
            {"description": self.description, **self.content} if self.description else self.content
        )


class ResponseFormat(OpenAIBody):
    unsupported = unsupported_fields("schema")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                "`response_format.json_schema` goes with the type json_schema, and no other",
                field="response_format.json_schema",
            )
        if self.json_schema:
            return self.json_schema.described()
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(OpenAIBody):
    """vLLM's way to ask."""

    unsupported = unsupported_fields("grammar", "structural_tag", "whitespace_pattern")

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = None


def _schema_of(given: dict[str, Any] | str) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise RequestError("the JSON schema is a string that is not JSON") from None


def _any_of(choices: list[str]) -> str:
    if not choices:
        raise RequestError("there is nothing to choose from", field="structured_outputs")
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)


class GenerationBody(OpenAIBody):
    """Only types are checked here. `SamplingParams` owns the ranges and the defaults."""

    unsupported = IN_REQUESTS

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: LenientInt | None = None
    temperature: float | None = None
    top_k: LenientInt | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: LenientInt | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[_TokenId, float] = Field(default_factory=dict)
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    n: LenientInt | None = None
    num_beams: LenientInt = 1
    length_penalty: float | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    cache_salt: str | None = None
    priority: LenientInt | None = None
    min_tokens: LenientInt | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: LenientInt | None = None
    prompt_logprobs: LenientInt | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None

    def _grammar(self) -> dict[str, Any]:
        """`json_schema` or `regex`, whichever of the many ways it was asked for in."""
        outputs = self.structured_outputs
        any_object = {"type": "object"} if outputs.json_object else None
        schemas = (
            self.response_format.as_schema(),
            outputs.json_schema,
            self.guided_json,
            any_object,
        )
        choices = [
            _any_of(each) for each in (outputs.choice, self.guided_choice) if each is not None
        ]
        regexes = (self.regex, outputs.regex, self.guided_regex, *choices)
        asked = [{"json_schema": _schema_of(each)} for each in schemas if each is not None]
        asked += [{"regex": each} for each in regexes if each is not None]
        if len(asked) > 1:
            raise RequestError("give only one schema, regex or list of choices", field="regex")
        return asked[0] if asked else {}

    def params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """The options that were sent, and `own`: those that a route spells in its own way."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        given |= self._grammar()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        given["stop"] = [stop for stop in stops if stop]  # Forms send an empty one for none.
        if self.max_tokens == _NO_LIMIT:
            given["max_tokens"] = None
        if self.num_beams > 1:  # A search does not sample.
            defaults = {}
        return SamplingParams(**{**defaults, **given, **own})
