"""Tells a checkpoint's format from its files."""

from collections.abc import Callable
from pathlib import Path

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.manifest import MANIFEST
from jetllama.checkpoint_convert.readers.hugging_face import HuggingFaceCheckpoint
from jetllama.checkpoint_convert.readers.meta import MetaCheckpoint
from jetllama.checkpoint_convert.readers.stored import open_stored
from jetllama.errors import ConfigError
from jetllama.files import Folder, HubFolder

_READERS: dict[str, Callable[[Folder], Checkpoint]] = {
    MANIFEST: open_stored,
    "config.json": HuggingFaceCheckpoint,
    "params.json": MetaCheckpoint,
}


def refuse_gguf(location: str) -> None:
    if location.lower().endswith(".gguf"):
        raise ConfigError(
            f"{location} is a GGUF file, which jetllama does not read; give the model's Hugging Face "
            "checkpoint, with --quantize_weights"
        )


def open_checkpoint(folder: Folder) -> Checkpoint:
    for marker, reader in _READERS.items():
        if folder.find(marker):
            return reader(folder)
    if adapter := folder.json("adapter_config.json"):
        base = str(adapter.get("base_model_name_or_path") or "its base model")[:100]
        raise ConfigError(
            f"{folder.location} is an adapter for {base}, not a whole model; merge the two with "
            "PEFT's `merge_and_unload`, and give the result"
        )
    for path in Path(folder.location).glob("*.gguf"):
        refuse_gguf(str(path))
    if isinstance(folder, HubFolder):
        raise ConfigError(
            f"{folder.location} is not a folder, and the Hugging Face Hub gave no model of that name; "
            "check the spelling, the network and HF_TOKEN"
        )
    raise ConfigError(f"{folder.location} is not a checkpoint: it has no {' or '.join(_READERS)}")
