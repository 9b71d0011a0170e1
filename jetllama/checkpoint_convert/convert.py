"""Writes our own checkpoints, a few tensors at a time."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as orbax

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.side_files import copy_side_files
from jetllama.checkpoint_convert.stored.arrays import ORDER, PARTS, OrbaxGroups, array_name
from jetllama.checkpoint_convert.stored.digests import chunk_digests, digest
from jetllama.checkpoint_convert.stored.manifest import (
    ArrayEntry,
    Manifest,
    ModelEntry,
    TensorEntry,
)
from jetllama.checkpoint_convert.stored.output import OutputFolder
from jetllama.errors import ConfigError, JetllamaError, first_line
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import Format, Formats
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.arrays import HostArray
from jetllama.util.files import local_path
from jetllama.util.progress import track

_GROUP_VALUES = 1 << 26  # Tensors are saved about this many values at a time, which bounds memory.
_CHUNK_BYTES = 2 << 20  # The unit of reading, so that a device can fetch its shard alone.


class ByteSizes(NamedTuple):
    before: int
    after: int


NamedTensors = Iterable[tuple[str, Matrix]]  # Every tensor of a model, by name, in any order.


def _parts_of(
    checkpoint: Checkpoint, name: str, tensor: Matrix, tensor_format: Format
) -> dict[str, HostArray]:
    parts = dict(zip(PARTS, map(np.ascontiguousarray, jax.tree.leaves(tensor))))
    if tensor_format.order:
        parts[ORDER] = checkpoint.column_order(name).astype(np.int32)
    return parts


def _save_group(
    folder: Path, group: str, checkpoint: Checkpoint, tensors: dict[str, Matrix], formats: Formats
) -> dict[str, TensorEntry]:
    parts = {
        name: _parts_of(checkpoint, name, each, formats[name]) for name, each in tensors.items()
    }
    arrays = {
        array_name(name, part): array for name in parts for part, array in parts[name].items()
    }
    chunks = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    with orbax.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / group, args=orbax.args.PyTreeSave(arrays, save_args=chunks))
    saved = OrbaxGroups(str(folder))

    def describe(name: str, array: HostArray) -> ArrayEntry:
        stored = saved.open(group, name, array.shape)
        chunk = stored.chunk_layout.read_chunk.shape  # Orbax chose it.
        digests = chunk_digests(array, chunk)
        return ArrayEntry(shape=array.shape, dtype=array.dtype.name, chunk=chunk, digests=digests)

    return {
        name: TensorEntry(
            shape=tensor.shape,
            scheme=tensor.scheme.name if isinstance(tensor, QuantizedArray) else None,
            group=group,
            arrays={
                part: describe(array_name(name, part), array) for part, array in parts[name].items()
            },
            order=formats[name].order,
        )
        for name, tensor in tensors.items()
    }


def _read_weights(checkpoint: Checkpoint, formats: Formats) -> NamedTensors:
    for name in track(checkpoint.config.tensors, "Converting"):
        yield name, checkpoint.read_as(name, checkpoint.whole(name), formats[name].scheme)


def _write_weights(
    checkpoint: Checkpoint, weights: NamedTensors, formats: Formats, output: OutputFolder
) -> dict[str, TensorEntry]:
    entries: dict[str, TensorEntry] = {}
    pending: dict[str, Matrix] = {}
    groups = 0
    for name, matrix in weights:
        pending[name] = matrix
        del matrix  # Or it would stay in memory while the next group is read.
        values = sum(math.prod(tensor.shape) for tensor in pending.values())
        if values >= _GROUP_VALUES or len(entries) + len(pending) == len(formats):
            with output.staged() as folder:
                entries |= _save_group(folder, f"weights-{groups}", checkpoint, pending, formats)
            pending.clear()
            groups += 1
    return entries


def _file_digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest(path.read_bytes()) for path in files}


def _size_before(checkpoint: Checkpoint) -> int:
    """Estimates the checkpoint's size in bytes, from one row of a layer's matrix."""
    config = checkpoint.config
    name = next(t.name for t in config.tensors.values() if t.in_layer and len(t.axes) == 2)
    _, columns = checkpoint.whole(name)
    row = checkpoint.read(name, (slice(0, 1), columns))
    row_bytes: int = sum(leaf.nbytes for leaf in jax.tree.leaves(row))
    return round(row_bytes / int(columns.stop) * config.parameters)


def _size_after(manifest: Manifest) -> int:
    arrays = [array for tensor in manifest.tensors.values() for array in tensor.arrays.values()]
    return sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)


def _cause(error: Exception) -> str:
    """The reason for a failed write. TensorStore buries errno in a long message, in two ways."""
    number = re.search(r"(?:OS error |os_error_code=\W?)(\d+)", str(error))
    return os.strerror(int(number[1])) if number else first_line(error)


def convert(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    *,
    tokenizer_path: str | None,
    scheme: str | None,
    formats: Formats,
    weights: NamedTensors | None,
    origin: str,
    location: str,
    overwrite: bool,
) -> ByteSizes:
    """Writes a checkpoint whose `open_weights` has run. `weights`, if given, replace its own."""
    source = checkpoint.side_files
    if source and Path(source.location).resolve() == local_path(location).resolve():
        raise ConfigError("--output_checkpoint_dir is the input; give another folder")
    before = _size_before(checkpoint)
    try:
        with ExitStack() as stack:
            output = OutputFolder(location, stack)
            if not overwrite and output.occupied:
                raise ConfigError(f"{location} is not empty; give another folder, or --overwrite")
            output.remove_stale_data()
            stack.callback(output.remove_stale_data)
            with output.staged() as folder:
                copy_side_files(tokenizer, source, tokenizer_path, folder)
                files = _file_digests(folder)
            manifest = Manifest(
                model=ModelEntry.of(checkpoint.config),
                scheme=scheme,
                converted_from=origin,
                data=output.data,
                files=files,
                tensors=_write_weights(
                    checkpoint, weights or _read_weights(checkpoint, formats), formats, output
                ),
            )
            output.commit(manifest.to_json())
    except JetllamaError:
        raise
    except Exception as error:  # Orbax, TensorStore and each storage client have their own.
        cause = _cause(error)
        raise ConfigError(f"cannot write {location}, which is unchanged: {cause}") from error
    return ByteSizes(before, _size_after(manifest))
