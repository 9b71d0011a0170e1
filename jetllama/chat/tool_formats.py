"""How each kind of model writes a tool call.

A format is a few patterns, from which both the grammar and the reader are made, and a way to write
calls. Patterns keep to the syntax that Python and llguidance share.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from jetllama.chat import harmony
from jetllama.chat.tools import TOOL_NAME, ToolSet
from jetllama.grammar import lark
from jetllama.grammar.lark import ANYTHING
from jetllama.grammar.syntax import END_PARAMETER, SPACE, gemma_key, python_keyword
from jetllama.tokenization import markers

ToolCall = Mapping[str, Any]  # A `name`, and `arguments` as a dict.
_GAP = r"[ \n]{0,2}"
_JSON_BEFORE_NAME = rf'\{{{SPACE}"name": ?"'
_JSON_AFTER_NAME = rf'",{SPACE}"(?:arguments|parameters)": ?'
_JSON_END = rf"{SPACE}\}}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _either(*texts: str) -> str:
    return f"(?:{'|'.join(map(re.escape, texts))})"


class ToolFormat(ABC):
    """Calls are `opening`, then one call or several with `separator` between, and then `closing`.

    A call is `before_name`, the name, `after_name`, the arguments and `after_arguments`.
    """

    name: ClassVar[str]
    argument_syntax: ClassVar[str] = "json"
    # Shows this format in a template that asks for calls but cannot render them.
    marker: ClassVar[str | None] = None
    # What goes between an answer's text and its calls. None if they never come together.
    after_text: ClassVar[str | None] = "\n"

    opening: ClassVar[str]
    before_name: ClassVar[str] = _JSON_BEFORE_NAME
    after_name: ClassVar[str] = _JSON_AFTER_NAME
    after_arguments: ClassVar[str] = _JSON_END
    separator: ClassVar[str | None]  # None if an answer has only one call.
    closing: ClassVar[str] = ""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """As the model would."""

    def write_preamble(self, text: str) -> str:
        """An answer's text, with all that goes between it and its calls."""
        return text + (self.after_text or "")

    def trigger(self, tools: ToolSet, *, beside_schema: bool) -> str:
        """A pattern for where an answer's text ends and its calls begin.

        Beside a schema, an answer is either its value or calls, so they can only come first.
        """
        anchor = r"\A" if beside_schema else ""
        return rf"{anchor}\s*{self.opening}"

    def up_to_arguments(self, *, first: bool) -> str:
        """A pattern from where the calls begin, or from the last arguments, with a group `name`."""
        lead = rf"\s*{self.opening}" if first else f"{self.after_arguments}{self.separator or ''}"
        return lead + self._head(f"(?<name>{TOOL_NAME.pattern})")

    def rules(self, tools: ToolSet, *, beside_schema: bool) -> list[str]:
        """Lark for `only_calls`, and for `text_or_calls`, whose text is a part of `TEXT`."""
        return [
            f"only_calls: {lark.regex(_GAP + self.opening)} call other_calls",
            "text_or_calls: TEXT | text_and_opening call other_calls",
            f"text_and_opening[lazy]: TEXT {lark.regex(self.opening)}",
            *self._call_rules(tools),
        ]

    def _head(self, name: str) -> str:
        return f"{self.before_name}{name}{self.after_name}"

    def _any_call(self, heads: Sequence[str]) -> str:
        """`heads` are Lark for what comes before each tool's arguments."""
        choices = " | ".join(f"{head} arguments_{n}" for n, head in enumerate(heads))
        return f"({choices}) {lark.regex(self.after_arguments)}"

    def _call_rules(self, tools: ToolSet) -> list[str]:
        """`call`; and `other_calls`, which is all that comes after the first."""
        separator = self.separator if tools.parallel else None
        more = "" if separator is None else f"({lark.regex(separator)} call)* "
        ending = lark.regex(self.closing + _GAP)
        heads = [
            f"{lark.literal(each.name)} {lark.regex(self.after_name)}" for each in tools.allowed
        ]
        call = f"{lark.regex(self.before_name)} {self._any_call(heads)}"
        return [f"call: {call}", f"other_calls: {more}{ending}"]


class Hermes(ToolFormat):
    name = "hermes"
    marker = opening = markers.TOOL_CALL
    before_name = _GAP + _JSON_BEFORE_NAME
    after_arguments = _JSON_END + _GAP + markers.END_TOOL_CALL
    separator = _GAP + opening

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{self.marker}\n{_json(each)}\n{markers.END_TOOL_CALL}" for each in calls)


class Qwen3Coder(ToolFormat):
    """These models often leave out the `<tool_call>` before `<function=`."""

    name = "qwen3_coder"
    argument_syntax = "tags"
    marker = "<function="
    after_text = "\n\n"
    opening = _either(markers.TOOL_CALL, marker)
    before_name = f"(?:{_GAP}{marker})?"
    after_name = r">\n"
    after_arguments = _GAP + markers.END_TOOL_CALL
    separator = _GAP + opening

    def write(self, calls: Sequence[ToolCall]) -> str:
        def one(call: ToolCall) -> str:
            parameters = "".join(
                f"<parameter={name}>\n{value if isinstance(value, str) else _json(value)}\n{END_PARAMETER}"
                for name, value in call["arguments"].items()
            )
            function = f"{self.marker}{call['name']}>\n{parameters}</function>"
            return f"{markers.TOOL_CALL}\n{function}\n{markers.END_TOOL_CALL}"

        return "\n".join(map(one, calls))


class _JsonList(ToolFormat):
    """A marker, and then the calls as a list."""

    before_name = rf"(?:{_GAP}\[{SPACE})?{_JSON_BEFORE_NAME}"
    after_text = ""
    separator = f",{SPACE}"
    closing = rf"(?:{SPACE}\])?"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.marker}{_json(list(calls))}"


class MistralList(_JsonList):
    name = "mistral"
    marker = markers.MISTRAL_CALLS
    opening = re.escape(marker)
    after_arguments = rf'(?:,{SPACE}"id": ?"[a-zA-Z0-9]{{9}}")?{_JSON_END}'


class Granite3(_JsonList):
    """Granite 3.1 also spells its marker as Hermes does."""

    name = "granite3"
    marker = markers.GRANITE_CALLS
    opening = _either(marker, markers.TOOL_CALL)


class MistralArguments(ToolFormat):
    name = "mistral_args"
    after_text = ""
    opening = separator = re.escape(markers.MISTRAL_CALLS)
    before_name = after_arguments = ""
    _own_id = re.escape(markers.MISTRAL_CALL_ID) + "[a-zA-Z0-9]{9}"
    after_name = f"(?:{_own_id})?{re.escape(markers.MISTRAL_ARGUMENTS)} ?"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(
            f"{markers.MISTRAL_CALLS}{each['name']}{markers.MISTRAL_ARGUMENTS}{_json(each['arguments'])}"
            for each in calls
        )


class DeepSeekR1(ToolFormat):
    name = "deepseek_r1"
    after_text = ""
    marker = opening = markers.DEEPSEEK_CALLS
    before_name = f"{markers.DEEPSEEK_CALL}function{markers.DEEPSEEK_SEPARATOR}"
    after_name = "\n```json\n"
    after_arguments = f"\n```{markers.DEEPSEEK_END_CALL}"
    separator = r"\n?"
    closing = f"(?:{markers.DEEPSEEK_END_CALLS})?"

    def write(self, calls: Sequence[ToolCall]) -> str:
        each = "\n".join(
            self._head(call["name"]) + _json(call["arguments"]) + self.after_arguments
            for call in calls
        )
        return f"{self.opening}{each}{markers.DEEPSEEK_END_CALLS}"


class Olmo3(ToolFormat):
    name = "olmo3"
    argument_syntax = "python"
    after_text = ""
    opening = markers.OLMO_CALLS
    before_name = _GAP
    after_name = r"\("
    after_arguments = ""
    separator = r"\n"
    closing = rf"\n?{markers.OLMO_END_CALLS}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = "\n".join(_python_call(each, _json) for each in calls)
        return f"{self.opening}{lines}{markers.OLMO_END_CALLS}"


class Gemma4(ToolFormat):
    name = "gemma4"
    argument_syntax = "gemma"
    after_text = ""
    opening = re.escape(markers.GEMMA_CALL)
    before_name = "call:"
    after_name = r"\{"
    after_arguments = re.escape(markers.GEMMA_END_CALL)
    separator = _GAP + opening

    def write(self, calls: Sequence[ToolCall]) -> str:
        start, end = markers.GEMMA_CALL + self.before_name, markers.GEMMA_END_CALL
        return "".join(f"{start}{each['name']}{_gemma(each['arguments'])}{end}" for each in calls)


def _gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{gemma_key(key)}:{_gemma(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    quote = markers.GEMMA_QUOTE
    return f"{quote}{value}{quote}" if isinstance(value, str) else _json(value)


class Harmony(ToolFormat):
    """A call is an answer's last message. Its header names the tool before or after the channel."""

    name = "harmony"
    after_text = ""
    opening = f"(?:{harmony.CALL_CHANNEL})?{harmony.RECIPIENT}"
    before_name = after_arguments = ""
    after_name = f"(?:{harmony.CALL_CHANNEL})?{harmony.HEADER_END}"
    separator = None

    def write(self, calls: Sequence[ToolCall]) -> str:
        header = harmony.header("commentary json")
        return "\n".join(
            f" to=functions.{each['name']}{header}{_json(each['arguments'])}" for each in calls
        )

    def write_preamble(self, text: str) -> str:
        return f"{harmony.header('commentary')}{text}{harmony.NEXT_MESSAGE}"

    def _header(self, name: str) -> str:
        """It has a channel, so that text which only names a recipient is no call."""
        channel, recipient = harmony.CALL_CHANNEL, harmony.RECIPIENT + name
        return f"(?:{channel}{recipient}(?:{channel})?|{recipient}{channel}){harmony.HEADER_END}"

    def trigger(self, tools: ToolSet, *, beside_schema: bool) -> str:
        return (r"\A" if beside_schema else "") + self._header(TOOL_NAME.pattern)

    def rules(self, tools: ToolSet, *, beside_schema: bool) -> list[str]:
        """The messages before a call are in the rules of harmony's `ReasoningFormat`."""
        heads = [lark.regex(self._header(re.escape(tool.name))) for tool in tools.allowed]
        return [f"only_calls: {self._any_call(heads)}", "text_or_calls: TEXT | only_calls"]


class _WholeAnswer(ToolFormat):
    """Calls need no marker at an answer's start. After text, they need a tag.

    Without one, the answer is a call only once it has named a real tool and come to its arguments.
    """

    after_text = None
    _TAG = _either(markers.PYTHON_TAG, markers.PYTHON_START)
    _END_TAG = f"{_either(markers.PYTHON_END)}?"
    # Llama 4's first template closes the tag before the call.
    _AFTER_TAG = _END_TAG + _GAP
    start: ClassVar[str] = ""  # After the tag, if there is one.
    needs_tag_beside_schema: ClassVar[bool] = False

    def _beginning(self, tools: ToolSet) -> str:
        names = _either(*(tool.name for tool in tools.allowed))
        return f"{_GAP}(?:{self._TAG}|{self.start}{self._head(names)})"

    def trigger(self, tools: ToolSet, *, beside_schema: bool) -> str:
        if not beside_schema:
            return rf"\A{self._beginning(tools)}|\s*{self._TAG}"
        return rf"\A{_GAP + self._TAG if self.needs_tag_beside_schema else self._beginning(tools)}"

    def rules(self, tools: ToolSet, *, beside_schema: bool) -> list[str]:
        needs_tag = beside_schema and self.needs_tag_beside_schema
        # One lexeme runs up to the arguments, since text may begin in the same way.
        lead = _GAP + (self._TAG + self._AFTER_TAG + self.start if needs_tag else self.opening)
        heads = [lark.regex(lead + self._head(re.escape(tool.name))) for tool in tools.allowed]
        return [
            f"only_calls: {self._any_call(heads)} other_calls",
            "text_or_calls: NOT_A_CALL | only_calls | text_and_tag after_tag",
            f"text_and_tag[lazy]: NOT_A_CALL {lark.regex(self._TAG)}",
            f"after_tag: {lark.regex(self._AFTER_TAG + self.start)} call other_calls",
            f"NOT_A_CALL: TEXT & ~{lark.regex(self._beginning(tools) + ANYTHING)}",
            *self._call_rules(tools),
        ]


class LlamaJson(_WholeAnswer):
    name = "llama3_json"
    # llguidance does not look far enough ahead to tell a bare call from a schema's own object.
    needs_tag_beside_schema = True
    opening = f"(?:{_WholeAnswer._TAG}{_WholeAnswer._AFTER_TAG})?"
    before_name = rf'\{{{SPACE}(?:"type": ?"function",{SPACE})?"name": ?"'
    separator = None
    closing = _WholeAnswer._END_TAG

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(
            _json({"name": each["name"], "parameters": each["arguments"]}) for each in calls
        )


class Pythonic(_WholeAnswer):
    name = "pythonic"
    argument_syntax = "python"
    start = rf"\[{SPACE}"
    opening = f"(?:{_WholeAnswer._TAG}{_WholeAnswer._AFTER_TAG})?{start}"
    before_name = after_arguments = ""
    after_name = r"\("
    separator = f",{SPACE}"
    closing = rf"{SPACE}\]{_WholeAnswer._END_TAG}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"[{', '.join(_python_call(each, _python) for each in calls)}]"


def _python_call(call: ToolCall, spell: Callable[[Any], str]) -> str:
    pairs = (f"{python_keyword(name)}={spell(value)}" for name, value in call["arguments"].items())
    return f"{call['name']}({', '.join(pairs)})"


def _python(value: Any) -> str:
    """With strings in double quotes, as Meta's examples have them."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_json(key)}: {_python(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


GENERIC_FORMAT = Hermes()  # For a model whose template has no format that we know.
# A template gets the first that reads its calls, or else the first whose marker it shows.
TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for each in (
        Qwen3Coder(),
        GENERIC_FORMAT,
        Granite3(),
        MistralList(),
        MistralArguments(),
        DeepSeekR1(),
        Olmo3(),
        Gemma4(),
        Harmony(),
        LlamaJson(),
        Pythonic(),
    )
}
