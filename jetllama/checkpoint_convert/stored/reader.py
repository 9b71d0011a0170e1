"""Our own checkpoints. docs/checkpoint-format.md describes them, and convert.py writes them."""

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    most_common_float_type,
    parsing,
)
from jetllama.checkpoint_convert.stored.arrays import ORDER, OrbaxGroups, array_name
from jetllama.checkpoint_convert.stored.digests import VerifiedArray, digest
from jetllama.checkpoint_convert.stored.manifest import FORMAT_VERSION, MANIFEST, Manifest
from jetllama.checkpoint_convert.stored.reader_version_1 import Version1Checkpoint
from jetllama.errors import ConfigError
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import STORED_SCHEMES, Format, Formats, scheme_named
from jetllama.util.arrays import HostArray
from jetllama.util.files import Folder


def open_stored(folder: Folder) -> Checkpoint:
    content, location = folder.json(MANIFEST), f"{folder.location}/{MANIFEST}"
    with parsing(location):
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{folder.location} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade jetllama"
            )
        if version == 1:
            return Version1Checkpoint(folder, content)
    return StoredCheckpoint(folder, Manifest.from_json(content, location))


class StoredCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        if manifest.scheme not in (None, *STORED_SCHEMES):
            raise ConfigError(f"{folder.location} is stored as {manifest.scheme}; upgrade jetllama")
        self.config = manifest.model.config()
        self.scheme = manifest.scheme
        self.origin = manifest.converted_from
        self.side_files = folder.child(manifest.data)
        self._tensors = manifest.tensors
        self._groups = OrbaxGroups(self.side_files.location)
        self._check_tensors()
        self.dtype = most_common_float_type(
            (array.dtype, array.shape)
            for entry in manifest.tensors.values()
            for array in entry.arrays.values()
            if entry.scheme is None
        )
        for name, expected in manifest.files.items():
            if digest(self.side_files.require(name).read_bytes()) != expected:
                raise ConfigError(
                    f"{name} of {self.side_files.location} is damaged or was edited; copy or "
                    "convert the checkpoint again, or give --tokenizer_path to convert"
                )

    def _check_tensors(self) -> None:
        """Checks that the tensors are exactly those that the family declares, in known schemes."""
        stored = {name: entry.shape for name, entry in self._tensors.items()}
        expected = {name: self.config.shape(name) for name in self.config.tensors}
        for name in sorted({*stored, *expected}):
            if stored.get(name) != expected.get(name):
                raise ConfigError(
                    f"tensor {name} is stored as {stored.get(name)}, and this release expects "
                    f"{expected.get(name)}; upgrade jetllama"
                )
            if (scheme := self._tensors[name].scheme) not in (None, *STORED_SCHEMES):
                raise ConfigError(f"tensor {name} is stored as {scheme}; upgrade jetllama")

    def stored_formats(self) -> Formats:
        return {
            name: Format(scheme_named(entry.scheme), entry.order)
            for name, entry in self._tensors.items()
        }

    def column_order(self, name: str) -> HostArray:
        with self._groups.reading(name):
            return self._open(name, ORDER)[(slice(None),)]

    def _open(self, name: str, part: str) -> VerifiedArray:
        tensor = self._tensors[name]
        entry = tensor.arrays[part]
        stored = self._groups.open(tensor.group, array_name(name, part), entry.shape)
        if stored.dtype.numpy_dtype.name != entry.dtype:
            raise ValueError(f"it is {stored.dtype.name}, not {entry.dtype}")
        return VerifiedArray(stored, entry.chunk, entry.digests)

    def read(self, name: str, index: Index) -> Matrix:
        entry = self._tensors[name]
        with self._groups.reading(name):
            values = self._open(name, "values")
            if entry.scheme is None:
                return values[index]
            scheme = STORED_SCHEMES[entry.scheme]
            offsets = self._open(name, "offsets") if scheme.has_offsets else None
            whole = QuantizedArray(
                values, self._open(name, "scales"), offsets, scheme, entry.shape[1]
            )
            rows, columns = index
            return whole[rows, columns]
