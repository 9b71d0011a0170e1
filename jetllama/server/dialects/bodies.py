"""Parses JSON bodies, and names the field that is at fault in a bad one."""

from functools import cache
from typing import Annotated, Any, ClassVar, Final, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from jetllama.api.params import MAX_IDS
from jetllama.errors import RequestError, UnsupportedError
from jetllama.server.dialects.fields import HARMLESS, UnsupportedFields, meant_by, note_ignored

T = TypeVar("T")
# A list that is refused at its first bad item. Otherwise each item makes an error of its own.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
# A type of validation error. Its context has the `name` that was sent.
_MISSPELT: Final = "misspelt"
_MAX_FIELDS = 100
_LONGEST_FIELD = 80  # Characters of a field's path that are quoted back.


def _without_point(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


LenientInt = Annotated[int, BeforeValidator(_without_point)]  # Some clients write 6 as 6.0.


class Body(BaseModel):
    """A JSON object with strictly typed fields. It refuses any other field."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Reads a body, or raises a `RequestError` that names the field at fault."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise _refusal(error) from None


class AnyObject(Body):
    """Describes a reply whose shape another API's own documents give."""

    model_config = ConfigDict(extra="allow")


def _refusal(error: ValidationError) -> RequestError:
    # Of a union's complaints, the one that got furthest in is the most telling.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda each: len(each["loc"]))
    # A location also holds the names of a union's members, such as `str` and `list[int]`.
    path = [str(part) for part in problem["loc"] if "[" not in str(part) and part != "str"]
    if problem["type"] == _MISSPELT:
        path.append(problem["ctx"]["name"])
    field = ".".join(path)[:_LONGEST_FIELD] or None
    where = f"`{field}`" if field else "the body"
    if problem["type"] == "extra_forbidden":
        return UnsupportedError(f"{where} is not supported", field=field)
    if problem["type"] == _MISSPELT:
        return RequestError(f"{where} is not a field; {problem['msg']}", field=field)
    return RequestError(f"{where}: {problem['msg']}", field=field)


class RequestBody(Body):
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
        """Whether to ignore a field that this object lacks. If it is not ignored, it is refused."""
        if name in HARMLESS or (name == "best_of" and body[name] == body.get("n")):
            return True
        if name in cls.unsupported:
            return body[name] in cls.unsupported[name]
        if meant := meant_by(name, cls._field_names()):
            context = {"name": name, "meant": meant}
            raise PydanticCustomError(_MISSPELT, "did you mean `{meant}`?", context)
        note_ignored("field", name)
        return True
