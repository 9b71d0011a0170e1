"""A conversation at the terminal."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Message
from jetllama.chat.templates import encode_chat
from jetllama.errors import RequestError
from jetllama.llm import LLM

_ANSWER_SHARE = 4  # Old turns are dropped to keep up to a quarter of the cache free for an answer.
_TURNS_IN_EXCHANGE = 2  # A question and its answer.
_HELP = "Ctrl-C stops an answer, /reset forgets the conversation, Ctrl-D or /exit leaves."


class ChatSession(NamedTuple):
    """Who answers, and how."""

    llm: LLM
    params: SamplingParams
    lora: str | None = None


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _print_best(session: ChatSession, prompt: str | list[Message]) -> str:
    """Prints a beam search's best answer once it is known, and returns it."""
    llm, params, lora = session
    start = time.perf_counter()
    try:
        if isinstance(prompt, str):
            (result,) = llm.generate(prompt, params, lora=lora)
        else:
            (result,) = llm.chat(prompt, params, lora=lora)
    except KeyboardInterrupt:
        _note("[interrupted]")
        return ""
    print(result.text, flush=True)
    _note(f"[{len(result.token_ids)} tokens in {time.perf_counter() - start:.2f} s]")
    return result.text


def _print_answer(session: ChatSession, prompt: str | list[Message]) -> str:
    """Streams an answer to stdout until it ends or Ctrl-C stops it, and returns its text.

    Its reasoning goes to stderr.
    """
    llm, params, lora = session
    if params.num_beams > 1:
        return _print_best(session, prompt)
    text = ""
    tokens = 0
    ending = ""
    has_reasoned = False
    start = first = last = time.perf_counter()
    with closing(llm.stream(prompt, params, lora=lora)) as deltas:
        try:
            for delta in deltas:
                last = time.perf_counter()
                if not tokens:
                    first = last
                if has_reasoned and delta.text and not text:
                    _note("\n")
                has_reasoned |= bool(delta.reasoning_content)
                text += delta.text
                tokens += len(delta.token_ids)
                if delta.finish_reason == "length":
                    ending = ", cut at the length limit"
                print(delta.reasoning_content, end="", file=sys.stderr, flush=True)
                print(delta.text, end="", flush=True)
        except KeyboardInterrupt:
            ending = ", interrupted"
    print(flush=True)
    rate = f", {(tokens - 1) / (last - first):.1f} tokens/s" if last > first else ""
    _note(f"[{tokens} tokens, first token in {first - start:.2f} s{rate}{ending}]")
    return text


def _line_reader() -> Callable[[], str]:
    """Reads lines with editing and history at a terminal, and plainly from a pipe."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    from prompt_toolkit import PromptSession

    _note(_HELP)
    session: PromptSession[str] = PromptSession("> ")
    return session.prompt


def converse(session: ChatSession, opening: Sequence[Message], *, raw: bool) -> None:
    """Answers each line until the input ends. `opening` starts every prompt, unless it is `raw`."""
    read_line = _line_reader()
    turns: list[Message] = []
    while True:
        try:
            line = read_line()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip() in ("/help", "/?"):
            _note(_HELP)
        elif line.strip() == "/reset":
            turns = []
        elif line.strip():
            try:
                if raw:
                    _print_answer(session, line)
                else:
                    turns = _take_turn(session, opening, turns, line)
            except (RequestError, UnicodeError) as error:
                _note(f"error: {error}")


def _take_turn(
    session: ChatSession, opening: Sequence[Message], turns: list[Message], line: str
) -> list[Message]:
    """Answers a line, and returns the turns to remember. The oldest go if they no longer fit."""
    llm, params, _ = session
    asked = [*turns, {"role": "user", "content": line}]
    room = min(params.max_tokens or 0, llm.layout.length // _ANSWER_SHARE)
    longest = min(llm.layout.context, llm.layout.length - room)
    while len(asked) > 1 and len(encode_chat(llm.tokenizer, [*opening, *asked])) > longest:
        asked = asked[_TURNS_IN_EXCHANGE:]
    answer = _print_answer(session, [*opening, *asked])
    if len(asked) <= len(turns):
        _note("[the earliest turns no longer fit, and were dropped]")
    return [*asked, {"role": "assistant", "content": answer}]
