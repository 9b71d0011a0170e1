"""Writes our own checkpoints, a few tensors at a time."""

import math
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as orbax

from jetllama.arrays import HostArray
from jetllama.checkpoint_convert.arrays import PARTS, Groups, array_name
from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.digests import chunk_digests, digest
from jetllama.checkpoint_convert.manifest import ArrayEntry, Manifest, ModelEntry, TensorEntry
from jetllama.checkpoint_convert.output import Output
from jetllama.checkpoint_convert.side_files import copy_side_files
from jetllama.errors import ConfigError, JetllamaError, first_line
from jetllama.progress import track
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.tokenization.tokenizer import Tokenizer

_GROUP_VALUES = 1 << 26  # Tensors are saved about this many values at a time, which bounds memory.
_CHUNK_BYTES = 2 << 20  # The unit of reading, so that a device can fetch its shard alone.


class Sizes(NamedTuple):
    before: int
    after: int


def _parts_of(tensor: Matrix) -> dict[str, HostArray]:
    return dict(zip(PARTS, jax.tree.leaves(tensor)))


def _save_group(folder: Path, group: str, tensors: dict[str, Matrix]) -> dict[str, TensorEntry]:
    arrays = {
        array_name(name, part): array
        for name, tensor in tensors.items()
        for part, array in _parts_of(tensor).items()
    }
    chunks = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    with orbax.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / group, args=orbax.args.PyTreeSave(arrays, save_args=chunks))
    saved = Groups(str(folder))

    def describe(name: str, array: HostArray) -> ArrayEntry:
        chunk = saved.open(
            group, name, array.shape
        ).chunk_layout.read_chunk.shape  # Orbax chose it.
        digests = chunk_digests(array, chunk)
        return ArrayEntry(shape=array.shape, dtype=array.dtype.name, chunk=chunk, digests=digests)

    return {
        name: TensorEntry(
            shape=tensor.shape,
            scheme=tensor.scheme.name if isinstance(tensor, QuantizedArray) else None,
            group=group,
            arrays={
                part: describe(array_name(name, part), array)
                for part, array in _parts_of(tensor).items()
            },
        )
        for name, tensor in tensors.items()
    }


def _write_weights(
    checkpoint: Checkpoint, scheme: str | None, output: Output
) -> dict[str, TensorEntry]:
    names = list(checkpoint.config.tensors)
    entries: dict[str, TensorEntry] = {}
    held: dict[str, Matrix] = {}
    groups = 0
    for name in track(names, "Converting"):
        whole = checkpoint.whole(name)
        held[name] = jax.tree.map(np.ascontiguousarray, checkpoint.read_as(name, whole, scheme))
        values = sum(math.prod(tensor.shape) for tensor in held.values())
        if values >= _GROUP_VALUES or name == names[-1]:
            with output.staged() as folder:
                entries |= _save_group(folder, f"weights-{groups}", held)
            held.clear()
            groups += 1
    return entries


def _file_digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest(path.read_bytes()) for path in files}


def _size_before(checkpoint: Checkpoint) -> int:
    """An estimate in bytes, from one row of a layer's matrix."""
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
    """TensorStore buries the system's error number in a long message, worded in two ways."""
    number = re.search(r"(?:OS error |os_error_code=\W?)(\d+)", str(error))
    return os.strerror(int(number[1])) if number else first_line(error)


def convert(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    *,
    tokenizer_path: str | None,
    scheme: str | None,
    origin: str,
    location: str,
    overwrite: bool,
) -> Sizes:
    source = checkpoint.side_files
    if source and Path(source.location).resolve() == Path(location).expanduser().resolve():
        raise ConfigError("--output_checkpoint_dir is the input; give another folder")
    checkpoint.open_weights()
    before = _size_before(checkpoint)
    try:
        with ExitStack() as stack:
            output = Output(location, stack)
            if not overwrite and output.occupied:
                raise ConfigError(f"{location} is not empty; give another folder, or --overwrite")
            output.sweep()
            stack.callback(output.sweep)
            with output.staged() as folder:
                copy_side_files(tokenizer, source, tokenizer_path, folder)
                files = _file_digests(folder)
            manifest = Manifest(
                model=ModelEntry.of(checkpoint.config),
                scheme=scheme,
                converted_from=origin,
                data=output.data,
                files=files,
                tensors=_write_weights(checkpoint, scheme, output),
            )
            output.commit(manifest.to_json())
    except JetllamaError:
        raise
    except Exception as error:  # Orbax, TensorStore and each storage client have their own.
        cause = _cause(error)
        raise ConfigError(f"cannot write {location}, which is unchanged: {cause}") from error
    return Sizes(before, _size_after(manifest))
