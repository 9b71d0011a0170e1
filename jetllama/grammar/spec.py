"""What an answer must follow, before it is compiled. It is plain data, so it can cross processes."""

import json
from typing import NamedTuple

from jetllama.api.params import SamplingParams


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
    def of(cls, params: SamplingParams) -> "GrammarSpec | None":
        if params.json_schema is not None:
            return cls(schema=json.dumps(params.json_schema))
        return None if params.regex is None else cls(regex=params.regex)

    def loosened(self) -> "GrammarSpec":
        """With any object allowed as the arguments of each tool that is not strict."""
        tools = (tool._replace(enforced=tool.strict) for tool in self.tools)
        return self._replace(tools=tuple(tools))

    @property
    def field(self) -> str:
        """The option to blame if it cannot be compiled."""
        if self.regex is not None:
            return "regex"
        return "tools" if self.schema is None else "json_schema"

    @property
    def noun(self) -> str:
        return "the JSON schema" if self.field == "json_schema" else f"`{self.field}`"
