"""Decodes tokens as they arrive, and watches the text for stop strings."""

from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence

from jetllama.tokenization.tokenizer import Tokenizer


class TextStream:
    """Holds back part of a character. Its chunks join to exactly the whole decode."""

    def __init__(
        self, tokenizer: Tokenizer, fresh: bool = True, *, shown: Mapping[str, int] | None = None
    ) -> None:
        """A stream that is not `fresh` continues a prompt, and keeps its leading space.

        The special tokens in `shown` are written by name. The others add no text.
        """
        self._piece: Callable[[int], bytes] = tokenizer.piece
        if shown:
            names = {token: name.encode() for name, token in shown.items()}
            self._piece = lambda token: names.get(token) or tokenizer.piece(token)
        self._drop_space = fresh and tokenizer.adds_prefix_space
        self._partial = b""

    def push(self, token: int) -> str:
        """Takes the next token, and returns the characters that it completes."""
        data = self._partial + self._piece(token)
        if self._drop_space and data:
            data = data.removeprefix(b" ")
            self._drop_space = False
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """Ends the stream. An unfinished character becomes one U+FFFD."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopChecker:
    """Cuts text at the stop string that ends first. It holds back text that may start one."""

    def __init__(self, stops: Sequence[str], *, keeps_stop: bool = False) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""
        self.found: str | None = None  # The stop string, once one has come.

    def push(self, text: str) -> str:
        """Takes more text, and returns the text that is now safe to show."""
        text = self.flush() + text
        matches = [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[: end if self._keeps_stop else start]
        cut = len(text)
        for stop in self._stops:
            at = text.find(stop[0], 0, cut)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, cut)
            if at >= 0:
                cut = at
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns the text that was held back."""
        held, self._held = self._held, ""
        return held
