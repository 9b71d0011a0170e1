"""The tokens that `jetllama convert --calibration_text` runs through a model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jetllama.bench.datasets import is_json, read_dataset_text, read_entries
from jetllama.chat.templates import encode_chat
from jetllama.checkpoint_convert.calibration import token_range, window_length
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.files import local_path

_PASSAGE_CHARS = 1 << 16  # Characters of plain text that are tokenized at a time.
_READ_PER_USED = 8  # Up to this many tokens are read per token used, to spread the windows.


def _passages(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the file's tokens. Conversations go through the chat template, if there is one."""
    text = read_dataset_text(path)
    if not is_json(path, text):
        for start in range(0, len(text), _PASSAGE_CHARS):
            yield tokenizer.encode_plain(text[start : start + _PASSAGE_CHARS])
        return
    for prompt, answer, _ in read_entries(path, kind=None):
        if answer and tokenizer.chat_template:
            yield encode_chat(tokenizer, [{"role": "user", "content": prompt}])
            yield tokenizer.encode_plain(answer)
            yield tokenizer.encode_with_specials(tokenizer.eos_token)
        else:
            yield tokenizer.encode_plain(f"{prompt}\n{answer}\n")


def calibration_windows(location: str, tokenizer: Tokenizer, model: ModelConfig) -> list[list[int]]:
    min_tokens, max_tokens = token_range(model)
    ids: list[int] = []
    for passage in _passages(local_path(location), tokenizer):
        ids += (token for token in passage if token < model.vocab)
        if len(ids) >= _READ_PER_USED * max_tokens:
            break
    if len(ids) < min_tokens:
        raise ConfigError(
            f"{location} has {len(ids):,} tokens, and calibrating this model needs "
            f"{min_tokens:,}, which is about {min_tokens * 3 // 4:,} words; "
            f"up to {max_tokens:,} tokens are used"
        )
    bos = tokenizer.with_bos([])
    length = window_length(model)
    starts = np.linspace(0, len(ids) - length, min(len(ids), max_tokens) // length, dtype=int)
    return [bos + ids[start : start + length - len(bos)] for start in starts]
