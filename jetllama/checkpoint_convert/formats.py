"""Tells a checkpoint's format from its files."""

from collections.abc import Callable
from pathlib import Path

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.manifest import MANIFEST
from jetllama.checkpoint_convert.readers.hugging_face import HuggingFaceCheckpoint
from jetllama.checkpoint_convert.readers.meta import MetaCheckpoint
from jetllama.checkpoint_convert.readers.peft import ADAPTER_CONFIG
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


def is_adapter(folder: Folder) -> bool:
    return not any(map(folder.find, _READERS)) and folder.find(ADAPTER_CONFIG) is not None


def open_checkpoint(folder: Folder) -> Checkpoint:
    for marker, reader in _READERS.items():
        if folder.find(marker):
            return reader(folder)
    if is_adapter(folder):
        raise ConfigError(f"{folder.location} is an adapter, and a whole model is needed here")
    for path in Path(folder.location).glob("*.gguf"):
        refuse_gguf(str(path))
    if isinstance(folder, HubFolder):
        raise ConfigError(
            f"{folder.location} is not a folder, and the Hugging Face Hub gave no model of that name; "
            "check the spelling, the network and HF_TOKEN"
        )
    raise ConfigError(f"{folder.location} is not a checkpoint: it has no {' or '.join(_READERS)}")
