"""Parses JSON bodies, and names the field that is at fault in a bad one."""

from typing import Annotated, Any, Final, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jetllama.errors import RequestError, UnsupportedError

T = TypeVar("T")
# A list that is refused at its first bad item. Otherwise each item makes an error of its own.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
MISSPELT: Final = (
    "misspelt"  # A type of validation error, whose context has the `name` that was sent.
)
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
    """For a reply whose shape another API's own documents give."""

    model_config = ConfigDict(extra="allow")


def _refusal(error: ValidationError) -> RequestError:
    # Of a union's complaints, the one that got furthest in is the most telling.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda each: len(each["loc"]))
    # A location also holds the names of a union's members, such as `str` and `list[int]`.
    path = [str(part) for part in problem["loc"] if "[" not in str(part) and part != "str"]
    if problem["type"] == MISSPELT:
        path.append(problem["ctx"]["name"])
    field = ".".join(path)[:_LONGEST_FIELD] or None
    where = f"`{field}`" if field else "the body"
    if problem["type"] == "extra_forbidden":
        return UnsupportedError(f"{where} is not supported", field=field)
    if problem["type"] == MISSPELT:
        return RequestError(f"{where} is not a field; {problem['msg']}", field=field)
    return RequestError(f"{where}: {problem['msg']}", field=field)
