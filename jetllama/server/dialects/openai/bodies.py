"""The fields that OpenAI's chat and completions requests have in common."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from jetllama.api.params import SamplingParams
from jetllama.errors import Param, RequestError
from jetllama.server.dialects.bodies import FailFastList, RequestBody
from jetllama.server.dialects.fields import unsupported_fields
from jetllama.server.dialects.sampling_fields import SAMPLING_FIELDS, sampling_body

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # The keys of a JSON object are strings.
_NO_LIMIT = -1  # llama.cpp's way to write it in `max_tokens`.
# OpenAI's APIs spell these options in their own ways. All others have `SamplingParams`' names and types.
_SPELT_OTHERWISE = {"logit_bias", "stop", "stop_token_ids", "logprobs", "json_schema"}
_SharedSampling = sampling_body(
    "SharedSampling", [n for n in SAMPLING_FIELDS if n not in _SPELT_OTHERWISE]
)


class StreamOptions(RequestBody):
    include_usage: bool = False


class NamedSchema(RequestBody):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A schema is always enforced strictly.
    content: dict[str, Any] = Field(default={}, alias="schema")

    def described(self) -> dict[str, Any]:
        """The schema, with the description that came beside it, which is meant for the model."""
        return (
            {"description": self.description, **self.content} if self.description else self.content
        )


class ResponseFormat(RequestBody):
    unsupported = unsupported_fields("schema")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must fit, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                Param("response_format.json_schema"), "goes with the type json_schema, and no other"
            )
        if self.json_schema:
            return self.json_schema.described()
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(RequestBody):
    """vLLM's way to ask for structured output."""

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


class GenerationBody(_SharedSampling):  # type: ignore[misc, valid-type]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[_TokenId, float] = Field(default_factory=dict)
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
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
        given = self.sampling_over(defaults)
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        given |= self._grammar()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        given["stop"] = [stop for stop in stops if stop]  # Forms send an empty one for none.
        if self.max_tokens == _NO_LIMIT:
            given["max_tokens"] = None
        return SamplingParams(**given | own)
