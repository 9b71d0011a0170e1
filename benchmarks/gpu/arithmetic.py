"""HLO's operations in NumPy, as far as they go into loop bounds and the choice of a branch."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.gpu.hlo import attribute, axes, integers, shape_of
from benchmarks.tpu.cycles.hlo import Instruction
from jetllama.util.arrays import HostArray

_KINDS = {"s": "int", "u": "uint", "f": "float", "b": "bfloat"}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


class UnknownValueError(Exception):
    """The program's control flow depends on something that cannot be worked out here."""


def _divide(a: HostArray, b: HostArray) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift_right_logical(a: HostArray, b: HostArray) -> Any:
    unsigned = f"uint{8 * a.itemsize}"
    return a.astype(unsigned) >> b.astype(unsigned)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert": np.asarray,
    "copy": np.asarray,
    "divide": _divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "remainder": np.fmod,
    "select": np.where,
    "shift-left": np.left_shift,
    "shift-right-arithmetic": np.right_shift,
    "shift-right-logical": _shift_right_logical,
    "sign": np.sign,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}


def _dtype(instruction: Instruction) -> Any:
    element = shape_of(instruction).element
    return np.dtype(bool if element == "pred" else _KINDS[element[0]] + element.lstrip("subf"))


def _constant(instruction: Instruction) -> Any:
    text = re.sub(r"/\*.*?\*/", "", instruction.arguments)
    if "..." in text:
        raise UnknownValueError(f"the text leaves out the value of {instruction.name}")
    words = re.findall(r"[^\s{},]+", text.replace("true", "1").replace("false", "0"))
    return np.array(list(map(float, words)))


def _in_memory_order(instruction: Instruction, x: HostArray) -> HostArray:
    return x.transpose(shape_of(instruction).major_to_minor).ravel()


def bitcast(instruction: Instruction, operand: Instruction, x: HostArray) -> HostArray:
    _, sizes, order = shape_of(instruction)
    memory: HostArray = _in_memory_order(operand, x).view(_dtype(instruction))
    return memory.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _broadcast(x: HostArray, sizes: tuple[int, ...], kept: tuple[int, ...]) -> HostArray:
    added = [axis for axis in range(len(sizes)) if axis not in kept]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(kept).tolist()), added), sizes)


def _pad(x: HostArray, fill: HostArray, padding: str) -> HostArray:
    widths = [integers(axis) for axis in padding.split("x")]
    if any(min(width) < 0 or any(width[2:]) for width in widths):
        raise UnknownValueError(f"padding of {padding} is not supported")
    return np.pad(x, [(width[0], width[1]) for width in widths], constant_values=fill)


def _reduce_window(instruction: Instruction, x: HostArray, start: HostArray, combine: Any) -> Any:
    window = dict(re.findall(r"(\w+)=([\dx_-]+)", attribute(instruction, "window")))
    if "pad" in window:
        x = _pad(x, start, window["pad"])
    views = np.lib.stride_tricks.sliding_window_view(x, integers(window["size"]))
    views = views[tuple(slice(None, None, n) for n in integers(window.get("stride", "")))]
    return combine.reduce(views, tuple(range(x.ndim, 2 * x.ndim)), initial=start)


def _window(x: HostArray, starts: Any, sizes: Any) -> tuple[slice, ...]:
    """A window of x, moved as far as it must be to lie inside."""
    clamped = np.clip(starts, 0, np.subtract(x.shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes))


def _starts(instruction: Instruction, indices: HostArray, name: str, rank: int) -> Iterator[Any]:
    """Where each window of a gather or a scatter starts. `name` maps index vectors to axes."""
    if "batching_dims" in instruction.attributes:
        raise UnknownValueError(f"{instruction.name} has batching dimensions")
    (vector_axis,) = axes(instruction, "index_vector_dim")
    if vector_axis == indices.ndim:
        indices = indices[..., None]
    for vector in np.moveaxis(indices, vector_axis, -1).reshape(-1, indices.shape[vector_axis]):
        starts = np.zeros(rank, int)
        starts[list(axes(instruction, name))] = vector
        yield starts


def _gather(instruction: Instruction, x: HostArray, indices: HostArray) -> HostArray:
    sizes, offsets = shape_of(instruction).sizes, axes(instruction, "offset_dims")
    windows = [
        x[_window(x, starts, axes(instruction, "slice_sizes"))]
        for starts in _starts(instruction, indices, "start_index_map", x.ndim)
    ]
    order = [axis for axis in range(len(sizes)) if axis not in offsets] + list(offsets)
    return np.reshape(windows, [sizes[axis] for axis in order]).transpose(np.argsort(order))


def _scatter(instruction: Instruction, operands: list[HostArray], combine: Any) -> HostArray:
    """Only for updates of one element each."""
    x, indices, updates = operands
    all_starts = list(_starts(instruction, indices, "scatter_dims_to_operand_dims", x.ndim))
    if updates.size != len(all_starts):
        raise UnknownValueError(f"{instruction.name} scatters whole windows")
    x = x.copy()
    for starts, update in zip(all_starts, updates.ravel()):
        if ((starts >= 0) & (starts < x.shape)).all():
            x[tuple(starts)] = combine(x[tuple(starts)], update)
    return x


def _apply(instruction: Instruction, operands: list[HostArray], combiner: str | None) -> Any:
    sizes = shape_of(instruction).sizes
    combine: Any = ELEMENTWISE.get(combiner or "")
    match instruction.opcode, operands:
        case opcode, _ if opcode in ELEMENTWISE:
            return ELEMENTWISE[opcode](*operands)
        case "constant", []:
            return _constant(instruction)
        case "iota", []:
            return np.indices(sizes)[axes(instruction, "iota_dimension")]
        case "compare", _:
            return _COMPARISONS[attribute(instruction, "direction")](*operands)
        case "bitcast-convert", [x]:
            return x.ravel().view(_dtype(instruction))
        case "reshape", [x]:
            return x
        case "transpose", [x]:
            return x.transpose(axes(instruction))
        case "broadcast", [x]:
            return _broadcast(x, sizes, axes(instruction))
        case "concatenate", _:
            return np.concatenate(operands, axes(instruction)[0])
        case "pad", [x, fill]:
            return _pad(x, fill, attribute(instruction, "padding"))
        case "slice", [x]:
            ranges = re.findall(r"\[.*?\]", attribute(instruction, "slice"))
            return x[tuple(slice(*integers(each)) for each in ranges)]
        case "dynamic-slice", [x, *starts]:
            return x[_window(x, starts, sizes)]
        case "gather", [x, indices]:
            return _gather(instruction, x, indices)
        case "scatter", _ if combine:
            return _scatter(instruction, operands, combine)
        case "reduce", [x, start] if combine:
            return combine.reduce(x, axes(instruction), initial=start)
        case "reduce-window", [x, start] if combine:
            return _reduce_window(instruction, x, start, combine)
    raise UnknownValueError(f"{instruction.name} is a {instruction.opcode}, which is not supported")


def apply(instruction: Instruction, operands: list[HostArray], combiner: str | None) -> HostArray:
    """An instruction's result. `combiner` is the opcode that a reduction or scatter applies."""
    result = np.asarray(_apply(instruction, operands, combiner))
    return result.astype(_dtype(instruction)).reshape(shape_of(instruction).sizes)
