"""Inspects a compiled program's HLO for copies and collectives that would make it slow."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jetllama.engine.layout import Layout

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%([\w.-]+) = (.+?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_SHAPE = re.compile(r"(\w+)\[([\d,]+)\](\{[^}]*\})?")
_QUANTIZED_TYPES = {"s8", "u8", "f8e4m3fn", "f8e5m2", "s4", "u4", "u16"}  # u16 holds int4 levels.
_PALLAS_TARGETS = ("tpu_custom_call", "mosaic_gpu")
_MATMUL_MARKS = ("kind=kOutput", "_gemm", "__cublas")  # The first is the TPU's.
_IN_PLACE_MARKS = ("output_to_operand_aliasing", "dynamic_update_slice")
_VIEW_OPCODES = {
    "parameter",
    "get-tuple-element",
    "tuple",
    "bitcast",
    "while",
    "opt-barrier",
    "copy-start",
}


@dataclass(frozen=True)
class ProgramStats:
    temp_bytes: int
    all_reduces: int
    all_gathers: int
    pallas_calls: int
    cache_copies: int
    dequantized_weights: int  # Weight-sized float arrays that are written to HBM.


def _computations(text: str) -> dict[str, str]:
    """Each computation's text, by its name."""
    bodies = re.split(r"^(?=\S)", text, flags=re.MULTILINE)
    return {body.split()[0].lstrip("%"): body for body in bodies if body.strip()}


def _instructions(text: str) -> Iterator[tuple[str, str, str, str]]:
    """(name, result, opcode, the rest) of each instruction outside a fusion.

    Only the results of those instructions are ever stored.
    """
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    for name, body in _computations(text).items():
        if name not in fused:
            yield from _INSTRUCTION.findall(body)


def _shapes(result: str) -> list[tuple[str, list[int], bool]]:
    """(type, sorted sizes other than 1, whether it is in HBM) for each array of a result."""
    return [
        (dtype, _sizes(map(int, sizes.split(","))), "S(" not in layout)
        for dtype, sizes, layout in _SHAPE.findall(result)
    ]


def _sizes(shape: Any) -> list[int]:
    return sorted(size for size in shape if size > 1)


def _is_quantized(dtype: Any) -> bool:
    return bool(dtype.itemsize == 1 or dtype == "uint16")


def inspect(compiled: jax.stages.Compiled, layout: Layout) -> ProgramStats:
    memory = compiled.memory_analysis()
    assert memory is not None
    text = compiled.as_text() or ""
    instructions = list(_instructions(text))
    gathering = {name for name, body in _computations(text).items() if " gather(" in body}

    def local_sizes(tree: Any) -> list[list[int]]:
        return [_sizes(a.sharding.shard_shape(a.shape)) for a in jax.tree.leaves(tree)]

    kv_cache = local_sizes(layout.abstract_kv_cache)
    narrow = [a for a in jax.tree.leaves(layout.abstract_weights) if _is_quantized(a.dtype)]
    smallest = min(map(math.prod, local_sizes(narrow)), default=math.inf)
    opcodes, copies, dequantized = [], 0, 0
    # Names of quantized weights, and of arrays of their levels derived from them without a matmul.
    quantized: set[str] = set()
    for name, result, opcode, rest in instructions:
        pallas = any(target in rest for target in _PALLAS_TARGETS)
        opcodes.append("pallas" if pallas else opcode.removesuffix("-start"))
        # A GPU scatters in place. If it needs a copy first, that is an instruction of its own.
        in_place = any(mark in rest for mark in _IN_PLACE_MARKS) or "scatter_fusion" in name
        operands = re.findall(r"%([\w.-]+)", rest.split(")")[0])
        multiplies = (
            pallas or opcode == "convolution" or any(mark in rest for mark in _MATMUL_MARKS)
        )
        # The embedding lookup. A fusion may be named for another operation than its gather.
        looks_up = "/gather" in rest or gathering & set(re.findall(r"calls=%?([\w.-]+)", rest))
        converts = not (multiplies or looks_up) and quantized.intersection(operands)
        for dtype, sizes, in_hbm in _shapes(result):
            copies += sizes in kv_cache and opcode not in _VIEW_OPCODES and not in_place
            large = math.prod(sizes) >= smallest
            if (
                large
                and dtype in _QUANTIZED_TYPES
                and (converts or opcode == "parameter")
                and sizes not in kv_cache
            ):
                quantized.add(name)
            dequantized += bool(large and converts and in_hbm and dtype in ("bf16", "f16", "f32"))
    all_reduces, all_gathers, pallas_calls = map(
        opcodes.count, ("all-reduce", "all-gather", "pallas")
    )
    return ProgramStats(
        memory.temp_size_in_bytes, all_reduces, all_gathers, pallas_calls, copies, dequantized
    )
