"""Writes an answer as it comes: its text to stdout, and all else to stderr."""

import sys
import time
from collections.abc import Generator
from contextlib import closing
from typing import TextIO

from jetllama.api.outputs import Delta
from jetllama.errors import escaped


def write(text: str, stream: TextIO) -> None:
    """A model's text cannot steer a terminal."""
    if stream.isatty():
        text = escaped(text, keep="\t\n")
    print(text, end="", file=stream, flush=True)


def note(text: str) -> None:
    write(f"{text}\n", sys.stderr)


def print_answer(deltas: Generator[Delta, None, None]) -> str:
    """Goes on until the answer ends or Ctrl-C stops it, and returns its text."""
    text = ending = ""
    tokens = 0
    has_reasoned = False
    start, first = time.perf_counter(), None
    with closing(deltas):
        try:
            for delta in deltas:
                last = time.perf_counter()
                first = first or last
                if has_reasoned and delta.text and not text:
                    note("\n")
                has_reasoned |= bool(delta.reasoning_content)
                text += delta.text
                tokens += len(delta.token_ids)
                if delta.finish_reason == "length":
                    ending = ", cut at the length limit"
                write(delta.reasoning_content, sys.stderr)
                write(delta.text, sys.stdout)
        except KeyboardInterrupt:
            ending = ", interrupted"
    print(flush=True)
    figures = [f"{tokens} tokens"] if tokens else []
    if first:
        figures.append(f"first token in {first - start:.2f} s")
    if first and tokens > 1 and last > first:
        figures.append(f"{(tokens - 1) / (last - first):.1f} tokens/s")
    note(f"[{(', '.join(figures) + ending).removeprefix(', ')}]")
    return text
