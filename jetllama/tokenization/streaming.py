"""Decodes tokens as they arrive. The chunks join to exactly the whole decode."""

from codecs import utf_8_decode
from collections.abc import Sequence

from jetllama.tokenization.tokenizer import Tokenizer


class TextStream:
    """Holds back part of a character, and text that may turn out to start a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), fresh: bool = True) -> None:
        """A stream that is not `fresh` continues a prompt, and keeps its leading space."""
        self._piece = tokenizer.piece
        self._stops = stops
        self._drop_space = fresh and tokenizer.adds_space
        self._partial = b""
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        data = self._partial + self._piece(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._before_stop(self._held + text) if self._stops else text

    def flush(self) -> str:
        """What was held. An unfinished character becomes one U+FFFD."""
        rest = "" if self.stopped else self._held + self._partial.decode(errors="replace")
        self._held, self._partial = "", b""
        return rest

    def _before_stop(self, text: str) -> str:
        found = [
            (text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text
        ]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        cut = len(text)
        for stop in self._stops:
            at = text.find(stop[0], 0, cut)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, cut)
            cut = cut if at < 0 else at
        self._held = text[cut:]
        return text[:cut]
