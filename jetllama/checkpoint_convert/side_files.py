"""Copies a checkpoint's tokenizer and its settings files into a stored checkpoint."""

import json
import shutil
import tempfile
from pathlib import Path

from jetllama.tokenization.loading import load_tokenizer, locate_tokenizer, save_tokenizer
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.files import Folder

_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    _TEMPLATE,
)


def copy_side_files(
    tokenizer: Tokenizer, checkpoint: Folder | None, tokenizer_path: str | None, target: Path
) -> None:
    """Each file comes from the first folder that has it, in the order that loading looks."""
    _, folders = locate_tokenizer(checkpoint, tokenizer_path)
    tokenizer.save_file(target)
    for folder in reversed(folders):
        for name in (*_SETTINGS, *_named_templates(folder)):
            if found := folder.find(name):
                (target / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, target / name)
    if _effective_settings(load_tokenizer(Folder(str(target)))) != _effective_settings(tokenizer):
        _write_merged_settings(tokenizer, target)


def _named_templates(folder: Folder) -> list[str]:
    paths = Path(folder.location, _NAMED_TEMPLATES).glob("*.jinja")
    return [f"{_NAMED_TEMPLATES}/{path.name}" for path in paths]


def _effective_settings(tokenizer: Tokenizer) -> tuple[object, ...]:
    return (
        tokenizer.bos_token,
        tokenizer.eos_token,
        tokenizer.adds_bos,
        tokenizer.adds_prefix_space,
        tokenizer.specials,
        tokenizer.added,
        tokenizer.other_tokens,
        tokenizer.stop_ids,
        tokenizer.chat_template,
        tokenizer.tool_template,
    )


def _write_merged_settings(tokenizer: Tokenizer, target: Path) -> None:
    """Writes settings that were merged from two folders over the files that were copied."""
    copied = Folder(str(target))
    with tempfile.TemporaryDirectory() as scratch:
        save_tokenizer(tokenizer, Path(scratch))
        for name in ("tokenizer_config.json", "generation_config.json"):
            merged = copied.json(name) | Folder(scratch).json(name)
            (target / name).write_text(json.dumps(merged, indent=1) + "\n")
    # These would outrank what has just been written, or add to it.
    shutil.rmtree(target / _NAMED_TEMPLATES, ignore_errors=True)
    (target / _TEMPLATE).unlink(missing_ok=True)
    (target / "config.json").unlink(missing_ok=True)
