"""The tools of a Responses request. A model knows only functions, so each is shown as one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jetllama.errors import Param, RequestError, UnsupportedError
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.fields import note_ignored

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # The one argument of a custom tool.
# The client runs these, but only OpenAI's models know what they take.
_WITH_BUILT_IN_SCHEMAS = ("local_shell", "shell", "apply_patch", "computer")


class OfferedTool(NamedTuple):
    kind: str  # "function", "custom" or "tool_search".
    name: str
    namespace: str | None
    function: Json  # As chat completions has it.
    is_deferred: bool

    @property
    def chat_tool(self) -> Json:
        return {"type": "function", "function": self.function}


def function_name(item: Json) -> str:
    """What the model calls the tool that a call or a `tool_choice` names."""
    name = str(item.get("name", ""))
    return f"{item['namespace']}.{name}" if item.get("namespace") else name


def _custom_parameters(tool: Json) -> Json:
    text: Json = {"type": "string", "description": "The tool's input, as plain text."}
    match tool.get("format"):
        case {"syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"definition": str(grammar)}:
            text["description"] += f" It must follow this grammar:\n{grammar}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


def _in_namespace(namespace: Json) -> Iterator[OfferedTool]:
    """The first tool's description also has the namespace's."""
    about = namespace.get("description")
    for tool in offered_tools(namespace.get("tools")):
        function = {**tool.function}
        function["name"] = function_name({"namespace": namespace.get("name"), "name": tool.name})
        if about:
            function["description"] = f"{about}\n\n{function.get('description') or ''}".strip()
            about = None
        yield tool._replace(namespace=namespace.get("name"), function=function)


def offered_tools(tools: Any) -> Iterator[OfferedTool]:
    """A hosted tool is left out, since only the vendor's servers could run it."""
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError(Param("tools"), "must be a list of objects")
    for tool in tools:
        kind = str(tool.get("type", "function"))
        if kind == "namespace":
            yield from _in_namespace(tool)
            continue
        if kind == "function":
            function = tool.get("function", tool)  # Some clients keep to chat's nested shape.
        elif kind == "custom":
            function = {**tool, "parameters": _custom_parameters(tool)}
        elif kind == TOOL_SEARCH and tool.get("execution") == "client":
            function = {**tool, "name": TOOL_SEARCH}
        elif kind.startswith(_WITH_BUILT_IN_SCHEMAS):
            raise UnsupportedError(
                Param("tools"), f"has one of type {kind!r:.60}; send it as a function"
            )
        else:
            note_ignored("hosted tool", kind)
            continue
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RequestError(Param("tools"), "needs a `name` for each function")
        yield OfferedTool(kind, function["name"], None, function, bool(tool.get("defer_loading")))


def all_tools(listed: list[Json], items: Iterable[Json]) -> list[OfferedTool]:
    """Those of `tools`, and those that items of the input have added or found."""
    tools = list(offered_tools(listed))
    later = {}
    for item in items:
        if item.get("type") in ("additional_tools", "tool_search_output"):
            was_found = item["type"] == "tool_search_output"
            for tool in offered_tools(item.get("tools")):
                later[tool.function["name"]] = tool._replace(
                    is_deferred=was_found or tool.is_deferred
                )
    names = {tool.function["name"] for tool in tools}
    return tools + [tool for name, tool in later.items() if name not in names]


def deferred_names(tools: Sequence[OfferedTool]) -> list[str]:
    """With no way to search for them, all tools are shown from the start."""
    can_search = any(tool.kind == TOOL_SEARCH for tool in tools)
    return [tool.function["name"] for tool in tools if tool.is_deferred and can_search]


def _named(choice: Any, tools: Sequence[OfferedTool]) -> Json | None:
    """The function that a choice names, or None if it names a hosted tool."""
    match choice:
        case {"type": "function" | "custom"}:
            name = function_name(choice)
        case {"type": "tool_search"}:
            name = TOOL_SEARCH
        case _:
            return None
    if all(tool.function["name"] != name for tool in tools):  # Its namespace may go unsaid.
        name = next((tool.function["name"] for tool in tools if tool.name == name), name)
    return {"type": "function", "function": {"name": name}}


def chat_tool_choice(choice: str | Json, tools: Sequence[OfferedTool]) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "tools": [*allowed]}:
            mode = choice.get("mode", "auto")
            named = [each for tool in allowed if (each := _named(tool, tools))]
            if mode == "none" or (mode == "auto" and not named):
                return "none"
            return {"allowed_tools": {"mode": mode, "tools": named}}
    if named_tool := _named(choice, tools):
        return named_tool
    raise UnsupportedError(
        Param("tool_choice"),
        f"forces a tool of type {choice.get('type')!r:.60}, which this server cannot run",
    )


def echoed_tool(tool: Json) -> Json:
    """In a response, a function has all of its fields."""
    is_function = tool.get("type") == "function"
    return dict.fromkeys(["description", "parameters", "strict"]) | tool if is_function else tool
