"""Decodes tokens as they arrive. The chunks join to exactly the whole decode."""

from codecs import utf_8_decode
from collections.abc import Callable, Mapping, Sequence

from jetllama.tokenization.tokenizer import Tokenizer


class TextStream:
    """Holds back part of a character, and text that may turn out to start a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        fresh: bool = True,
        *,
        shown: Mapping[str, int] | None = None,
        keeps_stop: bool = False,
    ) -> None:
        """A stream that is not `fresh` continues a prompt, and keeps its leading space.

        The special tokens in `shown` are written by name. The others add no text.
        """
        self._piece: Callable[[int], bytes] = tokenizer.piece
        if shown:
            names = {token: name.encode() for name, token in shown.items()}
            self._piece = lambda token: names.get(token) or tokenizer.piece(token)
        self._keeps_stop = keeps_stop
        self._stops = stops
        self._drop_space = fresh and tokenizer.adds_space
        self._partial = b""
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that is now safe to show."""
        data = self._partial + self._piece(token)
        if self._drop_space and data:
            data = data.removeprefix(b" ")
            self._drop_space = False
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._before_stop(self._held + text) if self._stops else text

    def flush(self) -> str:
        """Returns what was held back, at the end. An unfinished character becomes one U+FFFD."""
        rest = "" if self.stopped else self._held + self._partial.decode(errors="replace")
        self._held = ""
        self._partial = b""
        return rest

    def _before_stop(self, text: str) -> str:
        """Cuts at the stop string that ends first, or else holds back what may start one."""
        found = [
            (text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text
        ]
        if found:
            self.stopped = True
            end, start = min(found)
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
