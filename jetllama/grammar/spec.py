"""What an answer must follow, before it is compiled. It is plain data, so it can cross processes."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jetllama.errors import Param, RequestError


class ToolSchema(NamedTuple):
    name: str
    schema: str  # As JSON.
    strict: bool  # If not, a schema that cannot be compiled gives way to a looser one.
    enforced: bool = True  # If not, the arguments may be any object.


class GrammarSpec(NamedTuple):
    """A regex or a JSON schema; or else `rules`, in llguidance's Lark, that may build on one.

    In the rules, `answer` is the regex or the schema, and `arguments_N` is the Nth of `tools`.
    """

    regex: str | None = None
    schema: str | None = None  # As JSON.
    rules: str | None = None
    tools: tuple[ToolSchema, ...] = ()
    argument_syntax: str = "json"  # One of `ARGUMENT_SYNTAXES`.

    @classmethod
    def of(cls, json_schema: Mapping[str, Any] | None, regex: str | None) -> "GrammarSpec | None":
        if json_schema is not None:
            return cls(schema=json.dumps(json_schema))
        return None if regex is None else cls(regex=regex)

    def loosened(self) -> "GrammarSpec":
        """A copy that allows any object as the arguments of each tool that is not strict."""
        tools = (tool._replace(enforced=tool.strict) for tool in self.tools)
        return self._replace(tools=tuple(tools))

    def error(self, problem: str) -> RequestError:
        """An error that blames the field which this grammar came from."""
        if self.schema is not None:
            return RequestError("the JSON schema", problem, field="json_schema")
        return RequestError(Param("tools" if self.regex is None else "regex"), problem)
