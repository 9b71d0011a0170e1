"""Tells a checkpoint's format from its files."""

import re
from collections.abc import Callable
from pathlib import Path

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.readers.gguf.checkpoint import GgufCheckpoint
from jetllama.checkpoint_convert.readers.gguf.header import split_file_names
from jetllama.checkpoint_convert.readers.hugging_face import HuggingFaceCheckpoint
from jetllama.checkpoint_convert.readers.meta import MetaCheckpoint
from jetllama.checkpoint_convert.readers.peft import ADAPTER_CONFIG
from jetllama.checkpoint_convert.stored.manifest import MANIFEST
from jetllama.checkpoint_convert.stored.reader import open_stored
from jetllama.errors import ConfigError
from jetllama.util.files import Folder, HubFolder, local_path, open_folder

_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](.+)")
_READERS: dict[str, Callable[[Folder], Checkpoint]] = {
    MANIFEST: open_stored,
    "config.json": HuggingFaceCheckpoint,
    "params.json": MetaCheckpoint,
}


def locate(location: str, revision: str | None = None) -> tuple[Folder, str | None]:
    """A checkpoint's folder and, if the location is a GGUF file, its name there."""
    path = local_path(location)
    if not location.lower().endswith(".gguf") or path.is_dir():
        return open_folder(location, revision), None
    if location.startswith("gs://"):
        parent, _, name = location.rpartition("/")
        return open_folder(parent, revision), name
    if not path.parent.is_dir() and (on_hub := _HUB_FILE.fullmatch(location)):
        return open_folder(on_hub[1], revision), on_hub[2]
    if not path.exists():
        raise ConfigError(
            f"{location!r} does not exist; for a file on the Hub, write ORG/REPO/FILE"
        )
    return open_folder(location, revision), path.name


def _only_gguf(folder: Folder) -> str | None:
    """The name of the only GGUF model in a local folder. Vision towers (mmproj) do not count."""
    found = (path.name for path in Path(folder.location).glob("*.gguf"))
    names = sorted({split_file_names(name)[0] for name in found if "mmproj" not in name})
    if len(names) > 1:
        raise ConfigError(f"{folder.location} has {', '.join(names):.300}; give one of those files")
    return names[0] if names else None


def is_adapter(folder: Folder) -> bool:
    return not any(map(folder.find, _READERS)) and folder.find(ADAPTER_CONFIG) is not None


def open_checkpoint(folder: Folder, gguf_name: str | None = None) -> Checkpoint:
    if gguf_name:
        return GgufCheckpoint(folder, gguf_name)
    for marker, reader in _READERS.items():
        if folder.find(marker):
            return reader(folder)
    if is_adapter(folder):
        raise ConfigError(f"{folder.location} is an adapter, and a whole model is needed here")
    if name := _only_gguf(folder):
        return GgufCheckpoint(folder, name)
    if isinstance(folder, HubFolder):
        raise ConfigError(
            f"{folder.location} is not a folder, and the Hugging Face Hub gave no model of that name; "
            "check the spelling, the network and HF_TOKEN, and for GGUF add /FILE.gguf"
        )
    raise ConfigError(f"{folder.location} is not a checkpoint: it has no {' or '.join(_READERS)}")
