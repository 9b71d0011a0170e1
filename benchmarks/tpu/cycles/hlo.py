"""Reads the text of a compiled program, whose instructions are in the order that they run."""

import math
import re
from dataclasses import dataclass

from benchmarks.tpu.cycles.schedule import FormatError

_INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%([\w.-]+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.M
)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"\b[a-z]+?(\d*)(?:e\dm\d\w*)?\[([\d,]*)\](\{[^}]*\})?")
_INCIDENTAL = re.compile(r'metadata=\{op_name=".*?"[^}]*\}|metadata=\{[^}]*\}|backend_config=.*')


@dataclass(frozen=True)
class Array:
    size: int  # In bytes.
    in_hbm: bool


@dataclass(frozen=True)
class Instruction:
    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def arrays(self) -> list[Array]:
        """The arrays of the instruction's result. `S(n)` in a layout is a memory other than HBM."""
        return [
            Array(
                size=math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8,
                in_hbm="S(" not in layout,
            )
            for bits, sizes, layout in _ARRAY.findall(self.result)
        ]

    @property
    def scopes(self) -> list[str]:
        """The functions and `jax.named_scope`s that traced the instruction, outermost first."""
        found = re.search(r'op_name="(.*?)"', self.attributes)
        return found[1].split("/") if found else []

    @property
    def kernel(self) -> str | None:
        """The name that was given to `pallas_call`, or None if this is not a Pallas kernel."""
        return self.scopes[-2] if "tpu_custom_call" in self.attributes else None

    def called(self, role: str) -> list[str]:
        """The computations under an attribute such as `calls`, `body` or `branch_computations`."""
        found = re.search(rf"\b{role}=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(found[1]) if found else []


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for block in re.split(r"^(?=\S)", text, flags=re.MULTILINE):
            if heading := re.match(r"(ENTRY )?%([\w.-]+) \(", block):
                found = _INSTRUCTION.findall(block)
                self.computations[heading[2]] = [Instruction(*each) for each in found]
                if heading[1]:
                    self.entry = heading[2]
        self.instructions = {
            instruction.name: instruction
            for computation in self.computations.values()
            for instruction in computation
        }

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """The instructions that a fusion is made of, including those of nested fusions."""
        return [
            each
            for name in instruction.called("calls")
            for part in self.computations[name]
            for each in (part, *self.inside(part))
        ]

    def signature(self, instruction: Instruction) -> tuple[str | None, ...]:
        """A key shared by instructions that do the same work, of which the compiler dumps one."""

        def describe(each: Instruction) -> str:
            attributes = _INCIDENTAL.sub("", each.attributes).strip(", ")
            return _NAME.sub("", f"{each.result} {each.opcode} {each.arguments} {attributes}")

        operands = [self.instructions[name].result for name in instruction.operands]
        parts = sorted(map(describe, self.inside(instruction)))
        return instruction.kernel, describe(instruction), *operands, *parts

    def trips(self, loop: Instruction) -> int:
        """The trip count of a `while` that counts from zero up to a constant."""
        condition = self.computations[loop.called("condition")[0]]
        limits = [each.arguments for each in condition if each.opcode == "constant"]
        if len(limits) != 1 or "direction=LT" not in condition[-1].attributes:
            raise FormatError(f"how often {loop.name} runs depends on its data")
        return int(limits[0])
