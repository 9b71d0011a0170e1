"""A conversation at the terminal."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from jetllama.chat.conversation import Message
from jetllama.chat.templates import encode_chat
from jetllama.errors import RequestError
from jetllama.llm import LLM
from jetllama.scheduler.params import SamplingParams


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _print_best(llm: LLM, prompt: str | list[Message], params: SamplingParams) -> str:
    start = time.perf_counter()
    try:
        (result,) = (
            llm.generate(prompt, params) if isinstance(prompt, str) else llm.chat(prompt, params)
        )
    except KeyboardInterrupt:
        _note("[interrupted]")
        return ""
    print(result.text, flush=True)
    _note(f"[{len(result.token_ids)} tokens in {time.perf_counter() - start:.2f} s]")
    return result.text


def _print_answer(llm: LLM, prompt: str | list[Message], params: SamplingParams) -> str:
    """Streams to stdout until the answer ends, or Ctrl-C."""
    if params.num_beams > 1:
        return _print_best(llm, prompt, params)
    text, tokens, ending = "", 0, ""
    start = first = last = time.perf_counter()
    with closing(llm.stream(prompt, params)) as deltas:
        try:
            for delta in deltas:
                last = time.perf_counter()
                first = first if tokens else last
                text, tokens = text + delta.text, tokens + len(delta.token_ids)
                ending = ", cut at the length limit" if delta.finish_reason == "length" else ""
                print(delta.text, end="", flush=True)
        except KeyboardInterrupt:
            ending = ", interrupted"
    print(flush=True)
    rate = f", {(tokens - 1) / (last - first):.1f} tokens/s" if last > first else ""
    _note(f"[{tokens} tokens, first token in {first - start:.2f} s{rate}{ending}]")
    return text


def _line_reader() -> Callable[[], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    from prompt_toolkit import PromptSession

    _note("Ctrl-C stops an answer, /reset forgets the conversation, Ctrl-D or /exit leaves.")
    session: PromptSession[str] = PromptSession("> ")
    return session.prompt


def converse(llm: LLM, opening: Sequence[Message], raw: bool, params: SamplingParams) -> None:
    read_line, turns = _line_reader(), list[Message]()
    while True:
        try:
            line = read_line()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/reset":
            turns = []
        elif line.strip():
            try:
                turns = _take_turn(llm, opening, turns, line, raw, params)
            except (RequestError, UnicodeError) as error:
                _note(f"error: {error}")


def _take_turn(
    llm: LLM,
    opening: Sequence[Message],
    turns: list[Message],
    line: str,
    raw: bool,
    params: SamplingParams,
) -> list[Message]:
    if raw:
        _print_answer(llm, line, params)
        return []
    asked = [*turns, {"role": "user", "content": line}]
    room = min(params.max_tokens or 0, llm.layout.length // 4)  # Kept free for the answer.
    longest = min(llm.layout.context, llm.layout.length - room)
    while len(asked) > 1 and len(encode_chat(llm.tokenizer, [*opening, *asked])) > longest:
        asked = asked[2:]
    answer = _print_answer(llm, [*opening, *asked], params)
    if len(asked) <= len(turns):
        _note("[the earliest turns no longer fit, and were dropped]")
    return [*asked, {"role": "assistant", "content": answer}]
