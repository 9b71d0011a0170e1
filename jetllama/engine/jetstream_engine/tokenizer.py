"""Our tokenizer, as JetStream's orchestrator wants one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jetllama.engine.jetstream_engine.importing import import_jetstream
from jetllama.engine.layout import bucket_for, buckets
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.arrays import HostArray

# JetStream puts `bos_id` before every list of ids, even one that has a BOS, and even for a model
# that uses none. So it is given this sentinel, and the Engine adds a BOS if one is needed.
BOS_IF_NEEDED = -1
VERBATIM = -2  # A sentinel after BOS_IF_NEEDED: use the ids that follow as they are.
_Base: Any = import_jetstream("engine.tokenizer_api").Tokenizer


class JetStreamTokenizer(_Base):  # type: ignore[misc]
    bos_id = BOS_IF_NEEDED
    pad_id = 0

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def eos_id(self) -> int:
        return min(self._tokenizer.stop_ids, default=-1)

    @property
    def stop_tokens(self) -> set[int]:
        return set(self._tokenizer.stop_ids)

    def encode(self, s: str, **options: Any) -> tuple[HostArray, int]:
        """Padded ids and their count. Nothing is cut: the Engine refuses what is too long."""
        tokenizer = self._tokenizer
        ids = (
            tokenizer.encode(s)
            if options.get("is_bos", True)
            else tokenizer.encode_with_specials(s)
        )
        ids = ids or [BOS_IF_NEEDED, VERBATIM]  # An empty prompt; JetStream divides by the count.
        size = bucket_for(buckets(16, 1 << 24), len(ids))
        return np.pad(np.array(ids, np.int32), (0, size - len(ids))), len(ids)

    def decode(self, token_ids: Sequence[int], **_: Any) -> str:
        """JetStream decodes a token at a time, and rejoins lone bytes that are spelt <0xNN>."""
        if len(token_ids) != 1:
            return self._tokenizer.decode(token_ids)
        piece = self._tokenizer.piece(token_ids[0])
        lone = len(piece) == 1 and not piece.isascii()
        return f"<0x{piece[0]:02X}>" if lone else piece.decode(errors="replace")
