"""Follows a compiled program's loops and branches, for given inputs.

Values are worked out only when a condition asks for them, so weights and caches are never needed.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks.gpu import arithmetic
from benchmarks.gpu.hlo import Program, axes
from benchmarks.tpu.cycles.hlo import Instruction
from jetllama.util.arrays import HostArray

Lazy = Callable[[], Any]  # Gives an array, or for a tuple a list of `Lazy`.
CONTROL_OPCODES = {"while", "conditional", "call", "async-start"}


class Frame:
    """One run of one computation."""

    def __init__(self, program: Program, computation: str, arguments: list[Lazy]) -> None:
        self.program = program
        self.instructions = program.computations[computation]
        self._root = program.roots[computation]
        self._arguments = arguments
        self._values: dict[str, Any] = {}

    def result(self) -> Any:
        return self.value(self._root.name)

    def value(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._evaluate(self.program.instructions[name])
        return self._values[name]

    def _lazy_operands(self, instruction: Instruction) -> list[Lazy]:
        return [partial(self.value, name) for name in instruction.operands]

    def _evaluate(self, instruction: Instruction) -> Any:
        operands = self._lazy_operands(instruction)
        match instruction.opcode:
            case "parameter":
                return self._arguments[int(instruction.arguments)]()
            case "tuple":
                return operands
            case "get-tuple-element":
                return operands[0]()[axes(instruction, "index")[0]]()
            case "bitcast":
                source = self.program.instructions[instruction.operands[0]]
                return arithmetic.bitcast(instruction, source, operands[0]())
            case "while" | "conditional" | "call" | "fusion":
                frames = list(self.called_frames(instruction))
                return frames[-1].result() if frames else operands[0]()
        combiners = [self.program.roots[name].opcode for name in instruction.called("to_apply")]
        values = [operand() for operand in operands]
        return arithmetic.apply(instruction, values, combiners[0] if combiners else None)

    def called_frames(self, instruction: Instruction) -> Iterator["Frame"]:
        """The computations that an instruction runs, in order. A loop's last is its last body."""
        operands = self._lazy_operands(instruction)
        if instruction.opcode == "while":
            (condition,), (body,) = instruction.called("condition"), instruction.called("body")
            while Frame(self.program, condition, operands).result():
                frame = Frame(self.program, body, operands)
                yield frame
                operands = [frame.result]
        elif instruction.opcode == "conditional":
            index = int(operands[0]())
            branches = instruction.called("branch_computations")
            if not branches:
                index = 1 - index
                branches = instruction.called("true_computation")
                branches += instruction.called("false_computation")
            yield Frame(self.program, branches[index], [operands[1 + index]])
        else:
            (called,) = instruction.called("calls") or instruction.called("to_apply")
            yield Frame(self.program, called, operands)

    def executed(self) -> Iterator[Instruction]:
        """Every instruction outside a fusion, once for each time that it runs."""
        for instruction in self.instructions:
            if instruction.opcode not in CONTROL_OPCODES:
                yield instruction
                continue
            tests = [each for name in instruction.called("condition") for each in self._in(name)]
            yield from tests
            for frame in self.called_frames(instruction):
                yield from frame.executed()
                yield from tests

    def _in(self, computation: str) -> list[Instruction]:
        return self.program.computations[computation]


def executed(program: Program, inputs: Mapping[str, HostArray]) -> Iterator[Instruction]:
    """What runs, when the program's arguments of these names have these values."""

    def argument(parameter: Instruction) -> HostArray:
        name = parameter.name.rsplit(".", 1)[0]
        if name not in inputs:
            raise arithmetic.UnknownValueError(f"a loop or a branch depends on {name}")
        return inputs[name]

    arguments: list[Lazy] = [partial(argument, each) for each in program.parameters(program.entry)]
    return Frame(program, program.entry, arguments).executed()
