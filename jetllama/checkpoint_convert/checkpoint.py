"""What every reader provides: a config, and any slice of any tensor, in one common layout."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
import pydantic

from jetllama.errors import ConfigError, JetllamaError, first_line
from jetllama.models.config import ModelConfig
from jetllama.models.tensors import View
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import DEFAULT_SCHEME, Formats, Scheme, scheme_named
from jetllama.util.arrays import HostArray
from jetllama.util.files import Folder

Index = tuple[slice, ...]
_FLOAT_TYPES = {  # Each spelling in files, and the nearest dtype that an engine computes in.
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("f16", "float16"), "float16"),
    **dict.fromkeys(("f32", "float32", "f64", "float64"), "float32"),
}


class Checkpoint(ABC):
    config: ModelConfig
    scheme: str | None = None  # The scheme of most of its weights, if it is stored quantized.
    dtype = "bfloat16"  # The dtype of most unquantized weights. `open_weights` may correct it.
    quantizing_seconds = 0.0  # Seconds spent quantizing in `read_as`.
    side_files: Folder | None = None  # The folder of its tokenizer and the tokenizer's settings.
    origin: str | None = None  # What it was converted from.

    @abstractmethod
    def read(self, name: str, index: Index) -> Matrix:
        """Reads a slice of a tensor. Query and key rows are in Hugging Face's order for Llama."""

    def whole(self, name: str) -> Index:
        return tuple(slice(0, size) for size in self.config.shape(name))

    def open_weights(self) -> None:  # noqa: B027
        """Finds and checks the tensors, which may take a download. It may correct `config`."""

    def stored_formats(self) -> Formats:
        """Each tensor's format in the files. It may be a guess until `open_weights` has run."""
        return self.config.formats(scheme_named(self.scheme))

    def column_order(self, name: str) -> HostArray:
        """The input index of each column that `read` gives, if the format has an `order`."""
        raise KeyError(name)

    def formats(self, scheme: str | None, quantize_all: bool = False) -> Formats:
        """Each tensor's format when the model is loaded in `scheme`.

        With `quantize_all`, the tensors that a quantized file left as floats become int8.
        """
        if not self.scheme:
            return self.config.formats(scheme_named(scheme))
        rest = self.config.formats(DEFAULT_SCHEME if quantize_all else None)
        return {
            name: each if each.scheme else rest[name]
            for name, each in self.stored_formats().items()
        }

    def read_as(self, name: str, index: Index, scheme: Scheme | None) -> Matrix:
        """Reads a slice, and quantizes it unless it already is. Per-row scales need whole rows."""
        part = self.read(name, index)
        if scheme is None or isinstance(part, QuantizedArray):
            return part
        started_at = time.monotonic()
        quantized = quantize(np.asarray(part), scheme)
        self.quantizing_seconds += time.monotonic() - started_at
        return quantized

    def checksum(self) -> int:
        """A checksum of a few rows of each matrix in the first and last layers.

        That is enough to tell a fine-tune from its base.
        """
        self.open_weights()
        config = self.config
        checksum = zlib.crc32(f"{config.family.name} {config.parameters}".encode())
        for name, tensor in config.tensors.items():
            if name.startswith(("0.", f"{config.layers - 1}.")) and len(tensor.axes) == 2:
                rows, columns = self.whole(name)
                part = self.read(name, (slice(0, min(rows.stop, config.head_dim)), columns))
                for leaf in jax.tree.leaves(part):
                    checksum = zlib.crc32(leaf.tobytes(), checksum)
        return checksum

    def check_shape(
        self, name: str, label: str, shape: Sequence[int] | None, view: View | None = None
    ) -> None:
        if shape is None:
            raise ConfigError(f"the checkpoint has no tensor {label}; download it again")
        expected = self.config.shape(name)
        if view:
            expected = view.stored_shape(expected[1:])
        if tuple(shape) != expected:
            raise ConfigError(
                f"tensor {label} has shape {tuple(shape)}, but the model's config implies "
                f"{expected}; use the config that came with these weights"
            )


def float_type(spelling: object) -> str | None:
    """Our name for a type of safetensors, PyTorch or GGUF, if it is a plain float."""
    return _FLOAT_TYPES.get(str(spelling).lower().removeprefix("torch."))


def most_common_float_type(tensors: Iterable[tuple[object, Sequence[int]]]) -> str:
    """The float dtype that most matrix weights have, given each tensor's type and shape."""
    sizes: Counter[str] = Counter()
    for spelling, shape in tensors:
        if len(shape) > 1 and (name := float_type(spelling)):
            sizes[name] += math.prod(shape)
    return max(sizes, key=sizes.__getitem__, default=Checkpoint.dtype)


def check_float(label: str, dtype: str) -> None:
    if not float_type(dtype):
        raise ConfigError(
            f"tensor {label} is {dtype}, and the config does not say how it was quantized; give the "
            "unquantized checkpoint, with --quantize_weights"
        )


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns a missing or mistyped field of a JSON file into a message."""
    try:
        yield
    except JetllamaError:
        raise
    except KeyError as error:
        raise ConfigError(f"{what} has no {error}") from error
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field, value = problem["loc"][0], problem["input"]
        raise ConfigError(
            f"{what} is malformed: it gives {value!r:.60} for {field} ({problem['msg']})"
        ) from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"{what} is malformed: {first_line(error)}") from error


class RandomCheckpoint(Checkpoint):
    """Random weights of real shapes. Each row is a window on one seeded array of noise."""

    def __init__(
        self, config: ModelConfig, side_files: Folder | None = None, dtype: str = Checkpoint.dtype
    ) -> None:
        self.config = config
        self.dtype = dtype
        self.side_files = side_files
        if published := config.family.published_scheme:
            self.scheme = published.name
        noise = np.random.default_rng(0).standard_normal(1 << 20, np.float32) * 0.02
        self._noise = noise.astype("bfloat16")
        self._seeds = {name: seed for seed, name in enumerate(config.tensors)}

    def read(self, name: str, index: Index) -> Matrix:
        shape = self.config.shape(name)
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith("_bias") else 1, np.float32)[index]
        windows = np.lib.stride_tricks.sliding_window_view(self._noise, shape[1])
        rng = np.random.default_rng(self._seeds[name])
        starts = rng.choice(len(windows), shape[0], replace=False)
        rows, columns = index
        return windows[starts[rows], columns]
