"""A program that XLA has compiled for a GPU, and the shapes and attributes of its instructions."""

import math
import re
from typing import NamedTuple

from benchmarks.tpu.cycles.hlo import Instruction, Module

_SHAPE = re.compile(r"\b([a-z]\w*)\[([\d,]*)\](?:\{([\d,]*))?")


class Shape(NamedTuple):
    element: str  # As HLO spells it, such as "bf16".
    sizes: tuple[int, ...]
    major_to_minor: tuple[int, ...]


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def shape_of(instruction: Instruction) -> Shape:
    """The shape of an instruction's result, or of the first array in its tuple."""
    element, sizes, minor_to_major = _SHAPE.findall(instruction.result)[0]
    return Shape(element, integers(sizes), integers(minor_to_major)[::-1])


def element_count(instruction: Instruction) -> int:
    return math.prod(shape_of(instruction).sizes)


def byte_count(instruction: Instruction) -> int:
    return sum(array.size for array in instruction.arrays)


def attribute(instruction: Instruction, name: str) -> str:
    """The text of an attribute, which is empty if the instruction does not have it."""
    found = re.search(rf"(?:^|, ){name}=(\{{.*?\}}|[^,]+)", instruction.attributes)
    return found[1] if found else ""


def axes(instruction: Instruction, name: str = "dimensions") -> tuple[int, ...]:
    return integers(attribute(instruction, name))


class Program(Module):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        names = set(re.findall(r"^\s+ROOT %([\w.-]+)", text, re.MULTILINE))
        self.roots = {
            computation: next(each for each in instructions if each.name in names)
            for computation, instructions in self.computations.items()
        }

    def parameters(self, computation: str) -> list[Instruction]:
        found = [each for each in self.computations[computation] if each.opcode == "parameter"]
        return sorted(found, key=lambda parameter: int(parameter.arguments))

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]
