"""How each kind of model writes a tool call, as patterns that both the grammar and the reader use.

Every format has the tool's name and then its arguments in one JSON object. They differ in what
goes around that. Patterns keep to the syntax that Python and llguidance share.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from jetllama.chat.tools import Toolbox
from jetllama.tokenization.markers import END_TOOL_CALL, MISTRAL_CALLS, PYTHON_TAG, TOOL_CALL

GAP = r"[ \n]{0,2}"
ANYTHING = "(?s:.*)"


def head(names: str, key: str = "arguments") -> str:
    """A call's object, up to its arguments."""
    return rf'"name": ?"{names}", ?"{key}": ?'


def _calls(tools: Toolbox, before: str, after: str, key: str = "arguments") -> str:
    """The rule `call`: any allowed tool's head between two patterns, around its own arguments."""
    options = [
        f"/{before}{head(re.escape(tool.name), key)}/ arguments_{number} /{after}/"
        for number, tool in enumerate(tools.allowed)
    ]
    return f"call: {' | '.join(options)}"


class ToolFormat(ABC):
    @abstractmethod
    def trigger(self, tools: Toolbox, *, beside_schema: bool) -> str:
        """A pattern for where an answer's text ends and its calls begin.

        Beside a schema, an answer is either its value or calls, so they can only come first.
        """

    @abstractmethod
    def rules(self, tools: Toolbox, *, beside_schema: bool) -> Sequence[str]:
        """Lark for `only_calls`, and for `text_or_calls`, whose text is a part of `TEXT`."""


class _Marked(ToolFormat):
    """A marker starts the calls, wherever it comes."""

    opening: ClassVar[str]

    def trigger(self, tools: Toolbox, *, beside_schema: bool) -> str:
        anchor = r"\A" if beside_schema else ""
        return rf"{anchor}\s*{re.escape(self.opening)}"

    def rules(self, tools: Toolbox, *, beside_schema: bool) -> Sequence[str]:
        marker = re.escape(self.opening)
        return [
            f"only_calls: /{GAP}{marker}/ calls",
            "text_or_calls: TEXT | text_and_marker calls",
            f"text_and_marker[lazy]: TEXT /{marker}/",
            *self._after_marker(tools),
        ]

    @abstractmethod
    def _after_marker(self, tools: Toolbox) -> Sequence[str]:
        """The rule `calls`."""


class Hermes(_Marked):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, once for each call."""

    opening = TOOL_CALL

    def _after_marker(self, tools: Toolbox) -> Sequence[str]:
        more = f" (/{GAP}{TOOL_CALL}/ call)*" if tools.parallel else ""
        closing = END_TOOL_CALL.replace("/", r"\/")
        return [f"calls: call{more}", _calls(tools, rf"{GAP}\{{", rf"\}}{GAP}{closing}")]


class Mistral(_Marked):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`."""

    opening = MISTRAL_CALLS

    def _after_marker(self, tools: Toolbox) -> Sequence[str]:
        more = " (/, ?/ call)*" if tools.parallel else ""
        own_id = '(, ?"id": ?"[a-zA-Z0-9]{9}")?'
        return [rf'calls: / ?\[/ call{more} "]"', _calls(tools, r"\{", rf"{own_id}\}}")]


class Llama(ToolFormat):
    """The whole answer is `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`.

    Without the tag, JSON is a call only once it has named a real tool and come to its parameters.
    """

    _TAG = GAP + re.escape(PYTHON_TAG)
    _START = GAP + r'\{("type": ?"function", ?)?'
    _KEY = "(parameters|arguments)"

    def _beginning(self, tools: Toolbox) -> str:
        names = "|".join(re.escape(tool.name) for tool in tools.allowed)
        return f"({self._TAG}|{self._START}{head(f'({names})', self._KEY)})"

    def trigger(self, tools: Toolbox, *, beside_schema: bool) -> str:
        return rf"\A{self._TAG if beside_schema else self._beginning(tools)}"

    def rules(self, tools: Toolbox, *, beside_schema: bool) -> Sequence[str]:
        # llguidance does not look far enough ahead to tell a bare call from a schema's own object.
        tag = self._TAG if beside_schema else f"({self._TAG})?"
        return [
            "only_calls: call",
            "text_or_calls: NOT_A_CALL | call",
            f"NOT_A_CALL: TEXT & ~/{self._beginning(tools)}{ANYTHING}/",
            _calls(tools, tag + self._START, r"\}", self._KEY),
        ]
