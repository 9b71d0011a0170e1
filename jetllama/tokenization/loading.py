"""Finds a checkpoint's tokenizer, tells its kind, and applies the settings kept beside it."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jetllama.errors import ConfigError, first_line
from jetllama.files import Folder, checked, open_folder, read_text
from jetllama.tokenization.json_model import JsonTokenizer
from jetllama.tokenization.sentencepiece_model import SentencePieceTokenizer
from jetllama.tokenization.tiktoken_model import TiktokenTokenizer
from jetllama.tokenization.tokenizer import Tokenizer

# Meta's Llama 2 download keeps one tokenizer above its model folders.
_NAMES = ("tokenizer.json", "tokenizer.model", "../tokenizer.model")
# Files of text are told apart by how they start. Any other file is SentencePiece's.
_KINDS = (
    (re.compile(r'\s*\{\s*"'), JsonTokenizer),
    (re.compile(r"[A-Za-z0-9+/=]+ \d+\s"), TiktokenTokenizer),
)
_END_OF_TURN = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_MAX_VOCABULARY = 1 << 20  # An added token's id sizes a table, so an absurd one is passed over.


def _kind(path: Path) -> Callable[[Path], Tokenizer]:
    try:
        text = read_text(path)
    except ConfigError:  # It is not text.
        return SentencePieceTokenizer
    return next((kind for start, kind in _KINDS if start.match(text)), SentencePieceTokenizer)


def read_tokenizer(path: Path) -> Tokenizer:
    """Reads a tokenizer's file, of whatever kind, without the settings that lie beside it."""
    kind = _kind(checked(path))
    try:
        return kind(path)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"{path} is not a tokenizer.json, SentencePiece or tiktoken file: {first_line(error)}"
        ) from error


def locate_tokenizer(checkpoint: Folder | None, path: str | None) -> tuple[Path, list[Folder]]:
    """The tokenizer's file, and the folders that may hold its settings, best first."""
    folders = [checkpoint] if checkpoint else []
    if path and path.startswith("gs://") and path.endswith((".json", ".model")):
        parent, name = path.rsplit("/", 1)
        return open_folder(parent).require(name), folders or [open_folder(parent)]
    if path and os.path.isfile(os.path.expanduser(path)):
        # The checkpoint's own settings win: a file kept elsewhere may lie beside another model's.
        return Path(path).expanduser(), [*folders, open_folder(path)]
    if path:
        folders = [open_folder(path), *folders]
    for name in _NAMES:
        if found := folders[0].find(name):
            return found, folders
    raise ConfigError(
        f"there is no tokenizer.json or tokenizer.model in {folders[0].location}; "
        "give --tokenizer_path"
    )


def _token_name(entry: Any) -> str:
    """A token's name, which settings give as a string or as an object's `content`."""
    return str((entry.get("content") if isinstance(entry, dict) else entry) or "")


def _chat_template(folder: Folder, settings: dict[str, Any]) -> str | None:
    """The template in its own file, or else in the settings: the only one, or the default."""
    if path := folder.find("chat_template.jinja"):
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}.get("default")
    return template if isinstance(template, str) else None


def _add_tokens(tokenizer: Tokenizer, folder: Folder, settings: dict[str, Any]) -> None:
    """Adds a fine-tune's markers, past the end of a tokenizer.model or in its reserved places."""
    added = {
        _token_name(entry): key
        for key, entry in (settings.get("added_tokens_decoder") or {}).items()
    }
    for name, key in (added or folder.json("added_tokens.json")).items():
        if not name or not str(key).isdecimal():
            continue
        token = int(key)
        if token < _MAX_VOCABULARY and not tokenizer.piece(token):
            tokenizer.pieces += [b""] * (token + 1 - len(tokenizer.pieces))
            tokenizer.specials[name] = token


def _eos_ids(folder: Folder) -> list[int]:
    """The stop tokens that a checkpoint's configs give, each as one id or a list."""
    ids: list[Any] = []
    for name in ("config.json", "generation_config.json"):
        entry = folder.json(name).get("eos_token_id")
        if entry is not None:
            ids += entry if isinstance(entry, list) else [entry]
        if any(type(token) is not int for token in ids):
            raise ConfigError(f"`eos_token_id` in {name} is {entry!r:.60}; it must be token ids")
    return [token for token in ids if token >= 0]


def load_tokenizer(checkpoint: Folder | None, path: str | None = None) -> Tokenizer:
    """The tokenizer at `path`, or else the checkpoint's, with its template and stop tokens."""
    file, folders = locate_tokenizer(checkpoint, path)
    tokenizer = read_tokenizer(file)
    tokenizer.file = file
    for folder in reversed(folders):  # The best comes last, so that its settings win.
        settings = folder.json("tokenizer_config.json")
        tokenizer.bos_token = _token_name(settings.get("bos_token")) or tokenizer.bos_token
        tokenizer.eos_token = _token_name(settings.get("eos_token")) or tokenizer.eos_token
        if not isinstance(tokenizer, JsonTokenizer):  # That file says these things itself.
            tokenizer.adds_bos = settings.get("add_bos_token", tokenizer.adds_bos) is not False
            _add_tokens(tokenizer, folder, settings)
        tokenizer.chat_template = _chat_template(folder, settings) or tokenizer.chat_template
    names = [name for name in (tokenizer.eos_token, *_END_OF_TURN) if name in tokenizer.specials]
    from_model = _eos_ids(checkpoint) if checkpoint else []
    tokenizer.stop_ids = frozenset([tokenizer.specials[name] for name in names] + from_model)
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """So that `load_tokenizer` on the folder gives the same, wherever the settings came from."""
    shutil.copyfile(
        tokenizer.file, folder / _NAMES[0 if isinstance(tokenizer, JsonTokenizer) else 1]
    )
    settings = {
        name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "chat_template")
    }
    settings["added_tokens_decoder"] = {
        i: {"content": name} for name, i in tokenizer.specials.items()
    }
    for name, content in (
        ("tokenizer_config.json", {**settings, "add_bos_token": tokenizer.adds_bos}),
        ("generation_config.json", {"eos_token_id": sorted(tokenizer.stop_ids)}),
    ):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")
