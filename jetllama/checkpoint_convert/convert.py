"""Writes our own checkpoints, a few tensors at a time."""

import math
import os
import re
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as orbax

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.output import Output
from jetllama.checkpoint_convert.store import FORMAT_VERSION, PARTS, array_name
from jetllama.errors import ConfigError, JetllamaError, first_line
from jetllama.progress import track
from jetllama.tokenization.loading import save_tokenizer
from jetllama.tokenization.tokenizer import Tokenizer

_GROUP_VALUES = 1 << 26  # Tensors are saved about this many values at a time, which bounds memory.
_CHUNK_BYTES = 2 << 20  # The unit of reading, so that a device can fetch its shard alone.


class Sizes(NamedTuple):
    before: int
    after: int


def _save_group(path: Path, arrays: dict[str, Any]) -> None:
    chunks = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    with orbax.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=orbax.args.PyTreeSave(arrays, save_args=chunks))


def _write_weights(
    checkpoint: Checkpoint, scheme: str | None, output: Output
) -> tuple[dict[str, str], int]:
    """Each tensor's group, and the bytes written."""
    names, groups, written = checkpoint.config.tensor_names(), dict[str, str](), 0
    arrays, held = dict[str, Any](), 0
    group = "weights-0"
    for number, name in enumerate(track(names, "Converting"), 1):
        leaves = jax.tree.leaves(checkpoint.read_as(name, checkpoint.whole(name), scheme))
        arrays |= {
            array_name(name, p): np.ascontiguousarray(leaf) for p, leaf in zip(PARTS, leaves)
        }
        del leaves
        groups[name], held = group, held + math.prod(checkpoint.config.shape(name))
        if held >= _GROUP_VALUES or number == len(names):
            with output.staged() as folder:
                _save_group(folder / group, arrays)
            written += sum(array.nbytes for array in arrays.values())
            arrays, held, group = {}, 0, f"weights-{len(set(groups.values()))}"
    return groups, written


def _cause(error: Exception) -> str:
    """TensorStore buries the system's error number in a long message, worded in two ways."""
    number = re.search(r"(?:OS error |os_error_code=\W?)(\d+)", str(error))
    return os.strerror(int(number[1])) if number else first_line(error)


def convert(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    scheme: str | None,
    origin: str,
    location: str,
    overwrite: bool,
) -> Sizes:
    source = checkpoint.side_files
    if source and Path(source.location).resolve() == Path(location).expanduser().resolve():
        raise ConfigError("--output_checkpoint_dir is the input; give another folder")
    corner = checkpoint.read("0.up", (slice(0, 1), checkpoint.whole("0.up")[1]))
    width = sum(leaf.nbytes for leaf in jax.tree.leaves(corner)) / checkpoint.config.embed
    try:
        with ExitStack() as stack:
            output = Output(location, stack)
            if not overwrite and output.occupied:
                raise ConfigError(f"{location} is not empty; give another folder, or --overwrite")
            output.sweep()
            stack.callback(output.sweep)
            with output.staged() as folder:
                save_tokenizer(tokenizer, folder)
            groups, written = _write_weights(checkpoint, scheme, output)
            manifest = {
                "format_version": FORMAT_VERSION,
                "model": asdict(checkpoint.config),
                "scheme": scheme,
                "converted_from": origin,
                "data": output.data,
                "groups": groups,
            }
            output.commit(manifest)
    except JetllamaError:
        raise
    except Exception as error:  # Orbax, TensorStore and each storage client have their own.
        cause = _cause(error)
        raise ConfigError(f"cannot write {location}, which is unchanged: {cause}") from error
    return Sizes(round(width * checkpoint.config.parameters), written)
