"""Finds a checkpoint's tokenizer, tells its kind, and applies the settings kept beside it."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from jetllama.errors import ConfigError, first_line, flag
from jetllama.tokenization import markers
from jetllama.tokenization.jinja import compile_template
from jetllama.tokenization.json_model import JsonTokenizer
from jetllama.tokenization.merges_model import read_merges_tokenizer
from jetllama.tokenization.model_file import ModelFileTokenizer
from jetllama.tokenization.sentencepiece_model import SentencePieceTokenizer
from jetllama.tokenization.settings import TokenizerSettings
from jetllama.tokenization.tiktoken_model import TiktokenTokenizer
from jetllama.tokenization.tokenizer import Tokenizer, builtin_template
from jetllama.util.files import Folder, checked, local_path, open_folder, read_text

# Meta's Llama 2 download keeps one tokenizer above its model folders.
_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "vocab.json", "../tokenizer.model")
# Text files are told apart by how they start. Any other is SentencePiece's, unless named .json.
_KINDS = (
    (re.compile(r'\s*\{\s*"'), JsonTokenizer),
    (re.compile(r"[A-Za-z0-9+/=]+ \d+\s"), TiktokenTokenizer),
)
_HARMONY_STOPS = ("<|return|>", "<|call|>")
# These end an answer, even if a checkpoint's configs leave them out.
_END_OF_TURN = (
    *("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>"),  # Llama 3 and 4.
    *("<|im_end|>", "<|end|>"),  # ChatML, and Phi.
    *("<turn|>", markers.GEMMA_RESPONSE),  # Gemma 4, which asks for its calls' results.
    *_HARMONY_STOPS,
)
_LLAMA_2_SIZES = (32000, 32001)  # Its vocabulary size, without and with a padding token.
_WITH_LLAMA_2_FORMAT = ("llama", "mistral", "mixtral")  # Values of `model_type`.


def _detect_kind(path: Path) -> Callable[[Path], Tokenizer]:
    fallback = JsonTokenizer if path.suffix == ".json" else SentencePieceTokenizer
    try:
        text = read_text(path)
    except ConfigError:  # It is not text.
        return fallback
    return next((kind for start, kind in _KINDS if start.match(text)), fallback)


def read_tokenizer(path: Path, folders: list[Folder]) -> Tokenizer:
    """Reads a tokenizer file of any kind. `path` is in one of `folders`."""
    kind = _detect_kind(checked(path))
    try:
        if path.name == "vocab.json":
            home = next(folder for folder in folders if folder.find(path.name) == path.absolute())
            return read_merges_tokenizer(path, home)
        return kind(path)
    except ConfigError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"{path} is not a tokenizer.json, vocab.json, SentencePiece or tiktoken file: "
            f"{first_line(error)}"
        ) from error


def has_tokenizer(folder: Folder) -> bool:
    return any(folder.find(name) for name in _FILE_NAMES if not name.startswith(".."))


def locate_tokenizer(checkpoint: Folder | None, path: str | None) -> tuple[Path, list[Folder]]:
    """The tokenizer's file, and the folders that may hold its settings, best first."""
    folders = [checkpoint] if checkpoint else []
    if path and path.startswith("gs://") and path.endswith((".json", ".model")):
        parent, name = path.rsplit("/", 1)
        return open_folder(parent).require(name), folders or [open_folder(parent)]
    if path and os.path.isfile(local_path(path)):
        # The checkpoint's own settings win: a file kept elsewhere may lie beside another model's.
        return local_path(path), [*folders, open_folder(path)]
    if path:
        folders = [open_folder(path), *folders]
    for name in _FILE_NAMES:
        if found := folders[0].find(name):
            return found, folders
    raise ConfigError(
        f"there is no tokenizer.json, tokenizer.model or vocab.json in {folders[0].location}; "
        f"give {flag('tokenizer_path')}"
    )


def _apply_settings(settings: TokenizerSettings, tokenizer: Tokenizer) -> None:
    named = settings.named_tokens()
    tokenizer.bos_token = named.pop("bos_token", tokenizer.bos_token)
    tokenizer.eos_token = named.pop("eos_token", tokenizer.eos_token)
    tokenizer.other_tokens = {**tokenizer.other_tokens, **named}
    tokenizer.chat_template = settings.chat_template() or tokenizer.chat_template
    tokenizer.tool_template = settings.chat_template("tool_use") or tokenizer.tool_template
    if isinstance(tokenizer, ModelFileTokenizer):  # A tokenizer.json says these things itself.
        tokenizer.adds_bos = settings.values.get("add_bos_token", tokenizer.adds_bos) is not False
        for added in settings.added_tokens():
            tokenizer.add_token(*added)
    if isinstance(tokenizer, SentencePieceTokenizer):
        if settings.values.get("added_tokens_decoder"):  # It lists every special token.
            tokenizer.keep_special_only([added.name for added in settings.added_tokens()])
        for name in settings.special_names():
            tokenizer.make_special(name)
        if isinstance(spaced := settings.values.get("add_prefix_space"), bool):
            tokenizer.adds_prefix_space = spaced
        if isinstance(legacy := settings.values.get("legacy"), bool):
            tokenizer.adds_space_after_special = legacy


def _default_template(tokenizer: Tokenizer, checkpoint: Folder | None) -> str | None:
    """The chat template for a checkpoint with none. Llama 2's vocabulary implies its format."""
    model_type = checkpoint.json("config.json").get("model_type") if checkpoint else None
    if model_type not in (None, *_WITH_LLAMA_2_FORMAT):
        return None
    is_llama_2 = tokenizer.specials.get("</s>") == 2 and len(tokenizer.pieces) in _LLAMA_2_SIZES
    return builtin_template("llama2") if is_llama_2 else tokenizer.chat_template


def _eos_ids(folder: Folder) -> list[int]:
    """The stop tokens that a checkpoint's configs give, each as one id or a list."""
    ids: list[Any] = []
    for name in ("config.json", "generation_config.json"):
        config = folder.json(name)
        entry = config.get("eos_token_id")
        if entry is None and isinstance(text_config := config.get("text_config"), dict):
            entry = text_config.get("eos_token_id")  # The model also reads images.
        if entry is not None:
            ids += entry if isinstance(entry, list) else [entry]
        if any(type(token) is not int for token in ids):
            raise ConfigError(f"`eos_token_id` in {name} is {entry!r:.60}; it must be token ids")
    return [token for token in ids if token >= 0]


def _stop_ids(tokenizer: Tokenizer, checkpoint: Folder | None) -> frozenset[int]:
    specials = tokenizer.specials
    ids = {specials[name] for name in (tokenizer.eos_token, *_END_OF_TURN) if name in specials}
    ids.update(_eos_ids(checkpoint) if checkpoint else ())
    if specials.keys() >= {*_HARMONY_STOPS, markers.HARMONY_END}:
        ids.discard(specials[markers.HARMONY_END])  # There it ends one of an answer's messages.
    return frozenset(ids)


def load_tokenizer(checkpoint: Folder | None, path: str | None = None) -> Tokenizer:
    """The tokenizer at `path`, or else the checkpoint's, with its template and stop tokens."""
    file, folders = locate_tokenizer(checkpoint, path)
    tokenizer = read_tokenizer(file, folders)
    tokenizer.file = file
    tokenizer.chat_template = _default_template(tokenizer, checkpoint)
    for folder in reversed(folders):  # The best comes last, so that its settings win.
        _apply_settings(TokenizerSettings(folder), tokenizer)
    tokenizer.stop_ids = _stop_ids(tokenizer, checkpoint)
    tokenizer.generation_config = checkpoint.json("generation_config.json") if checkpoint else {}
    return tokenizer


def read_template(location: str) -> str:
    """Reads and checks the chat template that a user gives in place of the checkpoint's."""
    template = read_text(local_path(location))
    if "messages" not in template or re.match(r'\s*\{\s*"', template):
        raise ConfigError(
            f"{location} is not a Jinja chat template; give a file that loops over `messages`"
        )
    try:
        compile_template(template)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"{location} has a syntax error at line {error.lineno}: {first_line(error)}"
        ) from error
    return template


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Writes the tokenizer and its merged settings, for `load_tokenizer` to read back."""
    tokenizer.save_file(folder)
    settings = {
        name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "chat_template")
    }
    if tokenizer.tool_template:
        named = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
        settings["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    settings |= tokenizer.other_tokens
    settings["added_tokens_decoder"] = {
        token: {"content": name, "special": name in tokenizer.specials}
        for name, token in {**tokenizer.added, **tokenizer.specials}.items()
    }
    if isinstance(tokenizer, SentencePieceTokenizer):
        settings["add_prefix_space"] = tokenizer.adds_prefix_space
        settings["legacy"] = tokenizer.adds_space_after_special
    for name, content in (
        ("tokenizer_config.json", {**settings, "add_bos_token": tokenizer.adds_bos}),
        (
            "generation_config.json",
            {**tokenizer.generation_config, "eos_token_id": sorted(tokenizer.stop_ids)},
        ),
    ):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")
