"""A conversation's turns and settings, and the commands that change them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Message
from jetllama.cli.terminal.printing import note, print_answer
from jetllama.cli.terminal.speakers import Prompt, Speaker
from jetllama.errors import PromptTooLongError, RequestError

# A path such as /usr/bin is not a command.
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)
_TURNS_IN_EXCHANGE = 2  # A question and its answer.
_SETTINGS = {"temperature": float, "top_p": float, "top_k": int, "max_tokens": int, "seed": int}
KEYS = "Enter sends, and Alt-Enter starts a new line. Ctrl-C stops an answer, and Ctrl-D leaves."


@dataclass
class Session:
    speaker: Speaker
    options: dict[str, Any]  # The fields of `SamplingParams` that the user has set.
    system: str = ""
    is_raw: bool = False  # Whether each line is continued by itself, with no chat template.
    turns: list[Message] = field(default_factory=list)
    unanswered: str | None = None  # The last line, unless it is among the turns.

    def take(self, line: str) -> None:
        """Answers a line, or carries out its command. `/exit` raises `EOFError`."""
        if match := _COMMAND.fullmatch(line.strip()):
            name = _ALIASES.get(match[1].lower(), match[1].lower())
            if name not in COMMANDS:
                raise RequestError(
                    f"unknown command {match[1]}; /help lists them, and /{match[1]} sends it as text"
                )
            COMMANDS[name].run(self, match[2] or "")
        elif line.strip():
            self.ask(line[1:] if line.startswith("//") and _COMMAND.fullmatch(line[1:]) else line)

    def opening(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def prompt_for(self, line: str) -> Prompt:
        """The prompt for a line that is answered by itself, with no earlier turns."""
        return line if self.is_raw else [*self.opening(), {"role": "user", "content": line}]

    def ask(self, line: str) -> None:
        self.unanswered = line
        if self.is_raw:
            print_answer(self.speaker.answer(line, self.options))
            return
        asked = [*self.turns, {"role": "user", "content": line}]
        while (answer := self._answer_if_it_fits(asked)) is None:
            asked = asked[_TURNS_IN_EXCHANGE:]
        if len(asked) <= len(self.turns):
            note("[the earliest turns no longer fit, and were dropped]")
        self.turns, self.unanswered = [*asked, {"role": "assistant", "content": answer}], None

    def _answer_if_it_fits(self, asked: list[Message]) -> str | None:
        """With no older turn left to drop, it is answered or refused."""
        messages, may_drop = [*self.opening(), *asked], len(asked) > 1
        try:
            if may_drop and not self.speaker.has_room(messages, self.options):
                return None
            return print_answer(self.speaker.answer(messages, self.options))
        except PromptTooLongError:
            if may_drop:
                return None
            raise


def _help(session: Session, _: str) -> None:
    for name, command in COMMANDS.items():
        note(f"{f'{name} {command.argument}':20}{command.text}")
    note(KEYS)


def _system(session: Session, text: str) -> None:
    if session.is_raw:
        raise RequestError("there is no system message under --raw")
    session.system = text
    note("[the system message is set]" if text else "[there is no system message now]")


def _set(session: Session, text: str) -> None:
    if text:
        name, _, value = text.replace("=", " ").partition(" ")
        try:
            changed = session.options | {name: _SETTINGS[name](value)}
        except (KeyError, ValueError):
            raise RequestError(
                f"write /set NAME NUMBER, with one of {', '.join(_SETTINGS)}"
            ) from None
        SamplingParams(**changed)
        session.options = changed
    note(f"[{', '.join(f'{name} {value}' for name, value in session.options.items())}]")


def _undo(session: Session, _: str) -> None:
    if not session.turns:
        raise RequestError("there is nothing to undo")
    del session.turns[-_TURNS_IN_EXCHANGE:]
    session.unanswered = None
    note("[the last exchange is forgotten]")


def _retry(session: Session, _: str) -> None:
    if session.unanswered is not None:
        session.ask(session.unanswered)
    elif session.turns:
        *session.turns, question, _answer = session.turns
        session.ask(question["content"])
    else:
        raise RequestError("there is nothing to retry")


def _reset(session: Session, _: str) -> None:
    session.turns, session.unanswered = [], None
    note("[the conversation is forgotten]")


def _exit(session: Session, _: str) -> None:
    raise EOFError


class Command(NamedTuple):
    run: Callable[[Session, str], None]
    text: str
    argument: str = ""


COMMANDS = {
    "/system": Command(_system, "Sets the system message, or with no text removes it.", "TEXT"),
    "/set": Command(_set, f"Sets one of {', '.join(_SETTINGS)}, or shows them.", "NAME NUMBER"),
    "/retry": Command(_retry, "Answers the last message again."),
    "/undo": Command(_undo, "Forgets the last message and its answer."),
    "/reset": Command(_reset, "Forgets the conversation."),
    "/help": Command(_help, "Lists these."),
    "/exit": Command(_exit, "Leaves."),
}
_ALIASES = {"/?": "/help", "/clear": "/reset", "/bye": "/exit", "/quit": "/exit"}
