"""The tools that a conversation offers, and which of them the model may call."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jetllama.errors import Param, RequestError, UnsupportedError
from jetllama.grammar.spec import ToolSchema

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}
Json = dict[str, Any]


def _checked_tool(tool: object) -> tuple[Json, ToolSchema]:
    """As templates know it, in OpenAI's shape; and as the grammar needs it."""
    if not isinstance(tool, Mapping):
        raise RequestError(Param("tools"), "must be a list of objects")
    if (kind := tool.get("type", "function")) != "function":
        raise UnsupportedError(
            Param("tools"), f"has one of type {kind!r:.60}; only functions are supported"
        )
    function = tool.get("function")
    if not (isinstance(function, Mapping) and TOOL_NAME.fullmatch(str(function.get("name", "")))):
        raise RequestError(
            Param("tools"), "needs a `function.name` for each, of up to 128 letters, digits or _.:-"
        )
    name = str(function["name"])
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(
            Param("tools"), f"has `parameters` for {name} that are no schema of an object"
        )
    schema = {"type": "object", **parameters}
    if not function.get("parameters") or parameters == _NO_PARAMETERS:
        schema["additionalProperties"] = False
    try:
        schema_json = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(
            Param("tools"), f"has `parameters` for {name} that are not plain JSON"
        ) from None
    # Some templates fail without a description.
    described = {"name": name, "description": str(function.get("description") or "")}
    shown = {"type": "function", "function": {**described, "parameters": dict(parameters)}}
    return shown, ToolSchema(name, schema_json, strict=bool(function.get("strict")))


def _read_choice(choice: object) -> tuple[str, list[str] | None]:
    """`none`, `auto` or `required`, and the names that it is limited to, if any."""
    match choice:
        case None:
            return "auto", None
        case "none" | "auto" | "required":
            return str(choice), None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            return mode, [name for tool in tools for name in _read_choice(tool)[1] or ()]
    raise RequestError(
        Param("tool_choice"), "must be none, auto, required, a function, or allowed tools"
    )


@dataclass(frozen=True)
class ToolSet:
    shown: tuple[Json, ...] = ()  # To the model.
    allowed: tuple[ToolSchema, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Sequence[Any] | None, choice: object, parallel: bool) -> Self:
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        mode, names = _read_choice(choice)
        if len(tools or ()) > MAX_TOOLS:
            raise RequestError(Param("tools"), f"takes up to {MAX_TOOLS} tools")
        checked = [_checked_tool(tool) for tool in tools or ()]
        schemas = {schema.name: schema for _, schema in checked}
        if len(schemas) < len(checked):
            raise RequestError(Param("tools"), "has two of the same name")
        if mode == "required" and not schemas:
            raise RequestError(Param("tool_choice"), "asks for a call, and there are no `tools`")
        if names is not None and not (names and schemas.keys() >= set(names)):
            raise RequestError(Param("tool_choice"), "names a function that is not among `tools`")
        if mode == "none":
            return cls()
        is_one_function = isinstance(choice, Mapping) and "function" in choice
        return cls(
            shown=tuple(shown for shown, _ in checked),
            allowed=tuple(schemas[name] for name in dict.fromkeys(names or schemas)),
            required=mode == "required",
            parallel=parallel and not is_one_function,
        )

    def deferring(self, names: Collection[str]) -> Self:
        """These stay out of the list that the model is shown, until a search's result describes them.

        So loading one leaves the prompt's prefix as it was. A call that is forced needs its tool.
        """
        forced = {tool.name for tool in self.allowed} if self.required else set()
        hidden = set(names) - (forced if len(forced) < len(self.shown) else set())
        shown = tuple(tool for tool in self.shown if tool["function"]["name"] not in hidden)
        return replace(self, shown=shown or self.shown)


def describe_loaded(tools: Sequence[Any]) -> str:
    """The result of a search for tools, which are in OpenAI's shape."""
    functions = [
        json.dumps(_checked_tool(tool)[0]["function"], ensure_ascii=False) for tool in tools
    ]
    return "\n".join(["You can now call:", *functions]) if tools else "No tools were found."
