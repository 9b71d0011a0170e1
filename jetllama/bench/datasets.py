"""The requests of a benchmark: read from a file, or synthetic."""

import json
import logging
import random
import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from jetllama.bench.config import BenchConfig
from jetllama.chat.templates import render_chat
from jetllama.errors import ConfigError
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.files import local_path, read_text

logger = logging.getLogger(__name__)
_DEFAULT_OUTPUT_TOKENS = 128
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_PROMPT_KEYS = ("prompt", "text", "question", "instruction", "input")
_TURN_KEYS = ("value", "content")
_ANSWER_KEYS = ("completion", "response", "answer", "output")


class SampleRequest(NamedTuple):
    """A request to send."""

    prompt: str | list[int]
    input_tokens: int
    max_tokens: int


class Entry(NamedTuple):
    """One record of a dataset file. Its answer is used only to set `max_tokens`."""

    prompt: str
    answer: str = ""
    max_tokens: int | None = None


def _records(text: str, path: Path) -> list[Any]:
    """Parses a JSON array, or JSON values one after another."""
    decoder = json.JSONDecoder()
    records: list[Any] = []
    offset = 0
    while True:
        start = _NOT_SPACE.search(text, offset)
        if start is None:
            return records[0] if len(records) == 1 and isinstance(records[0], list) else records
        try:
            record, offset = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path} is not valid JSON: {error}; if it is plain text, end its name with .txt"
            ) from error
        records.append(record)


def _first_text(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((record[key] for key in keys if isinstance(record.get(key), str)), None)


def _first_exchange(turns: list[Any]) -> Entry | None:
    """A conversation's first question and the turn after it, in ShareGPT's keys or OpenAI's."""
    no_reply: dict[str, Any] = {}
    for turn, reply in zip(turns, [*turns[1:], no_reply]):
        speaker = _first_text(turn, ("from", "role")) or ""
        if speaker.strip().lower() in ("human", "user"):
            question = _first_text(turn, _TURN_KEYS) or ""
            return Entry(question, answer=_first_text(reply, _TURN_KEYS) or "")
    return None


def _entry(record: Any) -> Entry | None:
    """Reads a string, a conversation or an object with a prompt. Otherwise raises TypeError."""
    if isinstance(record, str):
        return Entry(record)
    turns = record.get("conversations", record.get("messages"))
    if turns is not None:
        return _first_exchange(turns)
    prompt = _first_text(record, _PROMPT_KEYS)
    limit = record.get("max_tokens")
    if isinstance(limit, float) and limit.is_integer():  # As pandas writes a column with gaps.
        limit = int(limit)
    if prompt is None or not (limit is None or (type(limit) is int and limit > 0)):
        raise TypeError
    return Entry(prompt, _first_text(record, _ANSWER_KEYS) or "", limit)


def read_dataset_text(path: Path) -> str:
    """Reads a dataset file. A binary file is refused here, since any line is a valid prompt."""
    text = read_text(path)
    if "\0" in text:
        raise ConfigError(f"{path} is not text; save it as UTF-8")
    return text


def is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".json", ".jsonl") or (suffix != ".txt" and text.lstrip()[:1] in ("{", "["))


def read_entries(path: Path, kind: str | None) -> list[Entry]:
    """Reads JSON records, or one prompt per line. With no `kind`, the format is detected."""
    text = read_dataset_text(path)
    entries = []
    plain = kind == "text" or (kind is None and not is_json(path, text))
    records = [line for line in text.split("\n") if line.strip()] if plain else _records(text, path)
    for number, record in enumerate(records, 1):
        try:
            entry = _entry(record)
            if entry:
                (entry.prompt + entry.answer).encode()  # Refuses a lone surrogate.
        except (TypeError, AttributeError, KeyError, UnicodeError) as error:
            raise ConfigError(
                f"record {number} of {path} needs `conversations`, or a `prompt` that is valid text and "
                "perhaps a positive `max_tokens`"
            ) from error
        if entry and entry.prompt.strip():
            entries.append(entry)
    if not entries:
        raise ConfigError(f"{path} has no prompts, or turns from `human` or `user`")
    if skipped := len(records) - len(entries):
        logger.warning("%d of the %d records in %s have no prompt", skipped, len(records), path)
    return entries


def _from_file(
    config: BenchConfig, path: Path, tokenizer: Tokenizer, rng: random.Random
) -> list[SampleRequest]:
    """Samples a file's entries, and goes through them again if there are too few."""
    entries = read_entries(path, config.dataset)
    samples = []
    for prompt, answer, limit in rng.sample(entries, min(config.num_prompts, len(entries))):
        text = (
            render_chat(tokenizer, [{"role": "user", "content": prompt}]) if config.chat else prompt
        )
        wanted = (
            config.output_length
            or limit
            or len(tokenizer.encode_plain(answer))
            or _DEFAULT_OUTPUT_TOKENS
        )
        samples.append(
            SampleRequest(text, input_tokens=len(tokenizer.encode(text)), max_tokens=wanted)
        )
    return list(islice(cycle(samples), config.num_prompts))


def _synthetic(
    config: BenchConfig, tokenizer: Tokenizer, rng: random.Random
) -> list[SampleRequest]:
    """Prompts of random tokens, after a shared prefix if the dataset has one."""
    ordinary = [token for token, piece in enumerate(tokenizer.pieces) if piece]
    prefix = rng.choices(
        ordinary, k=config.prefix_length if config.dataset == "shared_prefix" else 0
    )

    def near(mean: int) -> int:
        return max(1, round(mean * (1 + rng.uniform(-1, 1) * config.length_spread)))

    prompts = [
        prefix + rng.choices(ordinary, k=near(config.input_length))
        for _ in range(config.num_prompts)
    ]
    output = config.output_length or _DEFAULT_OUTPUT_TOKENS
    return [SampleRequest(ids, input_tokens=len(ids), max_tokens=near(output)) for ids in prompts]


def make_samples(
    config: BenchConfig, tokenizer: Tokenizer, round_index: int = 0
) -> list[SampleRequest]:
    """The requests of one round.

    Synthetic prompts differ by round, so that a server's prefix cache cannot carry over.
    """
    is_synthetic = config.dataset in ("random", "shared_prefix")
    if config.dataset and is_synthetic == bool(config.dataset_path):
        raise ConfigError(
            f"--dataset={config.dataset} {'takes no' if is_synthetic else 'needs'} --dataset_path"
        )
    if config.dataset_path:
        return _from_file(
            config, local_path(config.dataset_path), tokenizer, random.Random(config.seed)
        )
    return _synthetic(config, tokenizer, random.Random(f"{config.seed} {round_index}"))
