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

_PASSAGE = 1 << 16  # Characters of plain text that are tokenized at a time.
_READ_PER_USED = 8  # Windows are spread over this many times as much text, if there is that much.


def _passages(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Conversations are put through the model's chat template, if it has one."""
    text = read_dataset_text(path)
    if not is_json(path, text):
        for start in range(0, len(text), _PASSAGE):
            yield tokenizer.encode_plain(text[start : start + _PASSAGE])
        return
    for prompt, answer, _ in read_entries(path, kind=None):
        if answer and tokenizer.chat_template:
            yield encode_chat(tokenizer, [{"role": "user", "content": prompt}])
            yield tokenizer.encode_plain(answer)
            yield tokenizer.encode_marked(tokenizer.eos_token)
        else:
            yield tokenizer.encode_plain(f"{prompt}\n{answer}\n")


def calibration_windows(location: str, tokenizer: Tokenizer, model: ModelConfig) -> list[list[int]]:
    fewest, most = token_range(model)
    ids: list[int] = []
    for passage in _passages(Path(location).expanduser(), tokenizer):
        ids += (token for token in passage if token < model.vocab)
        if len(ids) >= _READ_PER_USED * most:
            break
    if len(ids) < fewest:
        raise ConfigError(
            f"{location} has {len(ids):,} tokens, and calibrating this model needs {fewest:,}, which "
            f"is about {fewest * 3 // 4:,} words; up to {most:,} tokens are used"
        )
    opening = tokenizer.with_bos([])
    length = window_length(model)
    starts = np.linspace(0, len(ids) - length, min(len(ids), most) // length, dtype=int)
    return [opening + ids[start : start + length - len(opening)] for start in starts]
