"""The bodies of HTTP requests. A field that is not named here is refused, never ignored."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from jetllama.errors import RequestError, UnsupportedError
from jetllama.scheduler.intake import Intake
from jetllama.scheduler.params import MAX_IDS, SamplingParams
from jetllama.scheduler.request import Request

MAX_PROMPTS = 256
T = TypeVar("T")
# Without fail_fast, a long bad list makes an error for each item.
Items = Annotated[list[T], Field(fail_fast=True)]
# Fields that cannot change the answer.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"),
    *("include_obfuscation", "prediction", "parsed", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "prompt_cache_breakpoint"),
}
# Features that we lack, and the values that do not ask for them.
_IDLE: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "suffix": [""],
    "best_of": [1],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        bias = body.get("logit_bias")
        if len(body) > 100 or (isinstance(bias, dict) and len(bias) > MAX_IDS):
            raise ValueError(f"it has over 100 fields, or `logit_bias` over {MAX_IDS} tokens")
        return {
            name: value
            for name, value in body.items()
            if value is not None and name not in _HARMLESS and value not in _IDLE.get(name, ())
        }

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            # Of a union's complaints, the one that got furthest in is the most telling.
            problem = max(
                error.errors(include_url=False, include_input=False),
                key=lambda each: len(each["loc"]),
            )
            path = [str(part) for part in problem["loc"] if "[" not in str(part) and part != "str"]
            where = f"`{'.'.join(path)[:80]}`" if path else "the body"
            if problem["type"] == "extra_forbidden":
                raise UnsupportedError(f"{where} is not supported") from None
            raise RequestError(f"{where}: {problem['msg']}") from None


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # Always so.
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                "`response_format.json_schema` goes with the type json_schema, and no other"
            )
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    n: int | None = None
    num_beams: int = 1
    length_penalty: float | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None

    @property
    def guided(self) -> bool:
        return self.regex is not None or self.response_format.type != "text"

    def params(self, **own: Any) -> SamplingParams:
        names = self.model_fields_set & {field.name for field in fields(SamplingParams)}
        given = {name: getattr(self, name) for name in names}
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.stream and self.num_beams > 1:
            raise RequestError(
                "`stream` cannot be used with `num_beams`: the best answer is known only at the end"
            )
        return SamplingParams(**{**given, **own}, json_schema=self.response_format.as_schema())


class CompletionBody(GenerationBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    def requests(self, intake: Intake) -> list[Request]:
        params = self.params(prompt_logprobs=self.logprobs if self.echo else None)
        if len(self.prompts) > MAX_PROMPTS:
            raise RequestError(
                f"`prompt` has {len(self.prompts)} prompts, and the limit is {MAX_PROMPTS}"
            )
        return [intake.request(prompt, params) for prompt in self.prompts]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]
    name: str | None = None  # No Llama format has a place for it.

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(parts),
        }


class ChatBody(GenerationBody):
    messages: Items[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def requests(self, intake: Intake) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true")
        limit = self.max_completion_tokens
        params = self.params(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [intake.chat([message.plain() for message in self.messages], params)]


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Items[ChatMessage] | None = None
    add_special_tokens: bool = True

    def tokens(self, intake: Intake) -> list[int]:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either `prompt` or `messages`")
        if self.prompt is None:
            return intake.encode_chat([message.plain() for message in self.messages or ()])
        return intake.encode(self.prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]

    def text(self, intake: Intake) -> str:
        intake.check_ids("`tokens`", self.tokens)
        return intake.tokenizer.decode(self.tokens)
