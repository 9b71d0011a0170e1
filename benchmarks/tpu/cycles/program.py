"""Adds up a compiled program, instruction by instruction, in the order that they run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax

from benchmarks.tpu.cycles import machine
from benchmarks.tpu.cycles.hlo import Instruction, Module
from benchmarks.tpu.cycles.machine import Clock, Timing
from benchmarks.tpu.cycles.schedule import FormatError, Schedule, take_dumps

_TOP_LEVEL = "TLP"  # The dump of the code that calls all the rest.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COLLECTIVES = {"all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"}
_LAYOUT_CHANGES = {"copy", "reshape", "transpose", "bitcast", "get-tuple-element"}
_MATMUL_KERNELS = {"blockwise_matmul", "grouped_matmul"}


@dataclass(frozen=True)
class Entry:
    instruction: Instruction
    part: str
    cycles: float


@dataclass
class Count:
    entries: list[Entry] = field(default_factory=list)
    top_level_cycles: int = 0

    def parts(self) -> dict[str, float]:
        parts: dict[str, float] = defaultdict(float, other=self.top_level_cycles)
        for entry in self.entries:
            parts[entry.part] += entry.cycles
        return parts


class Program:
    def __init__(self, lowered: jax.stages.Lowered, dump_folder: Path) -> None:
        self.module = Module(lowered.compile().as_text() or "")
        dumps = take_dumps(dump_folder)
        if _TOP_LEVEL not in dumps:
            raise FormatError("the compiler dumped nothing; libtpu was loaded too early")
        self.top_level = Schedule.parse(dumps[_TOP_LEVEL])
        self._dumps = {
            self.module.signature(self.module.instructions[name]): text
            for name, text in dumps.items()
            if name in self.module.instructions
        }
        self._schedules: dict[str, Schedule] = {}

    def schedule(self, instruction: Instruction) -> Schedule | None:
        text = self._dumps.get(self.module.signature(instruction))
        if text is not None and text not in self._schedules:
            self._schedules[text] = Schedule.parse(text)
        return None if text is None else self._schedules[text]

    def kernels(self) -> dict[str, Schedule]:
        """The Pallas kernels, by name."""
        return {
            instruction.kernel: schedule
            for instruction in self.module.instructions.values()
            if instruction.kernel and (schedule := self.schedule(instruction))
        }


class Counter:
    """Counts one run of a program.

    XLA fetches weights into VMEM ahead of their matmuls. Those copies get the HBM time that other
    instructions leave idle, and what is left of one when it is needed is charged to the matmuls.
    """

    def __init__(
        self,
        program: Program,
        clock: Clock,
        collective_seconds: Callable[[int], float],
        operands: dict[str, dict[int, list[int]]],
        taken: Collection[str] = (),
        trips: Mapping[str, int] | None = None,
    ) -> None:
        """`operands` are by kernel. A conditional runs the branch that has a scope in `taken`.

        `trips` are the trip counts of data-dependent loops, by each loop's innermost scope.
        """
        self._program, self._module, self._clock = program, program.module, clock
        self._collective_seconds = collective_seconds
        self._operands, self._taken = operands, set(taken)
        self._stated_trips = trips or {}
        self._timings: dict[Schedule, Timing] = {}
        self._copies: dict[str, float] = {}  # The HBM cycles that each copy in flight still needs.
        self._parts: dict[str, str] = {}
        self._count = Count(top_level_cycles=len(program.top_level.bundles))

    def count(self) -> Count:
        self._run(self._module.entry)
        return self._count

    def _run(self, computation: str) -> None:
        for instruction in self._module.computations[computation]:
            self._parts[instruction.name] = self._part(instruction)
            if instruction.opcode == "while":
                for _ in range(self._trips(instruction)):
                    self._run(instruction.called("body")[0])
            elif instruction.opcode == "conditional":
                self._run(self._branch(instruction))
            elif instruction.opcode == "call":
                self._run(instruction.called("to_apply")[0])
            elif instruction.opcode not in _FREE:
                part = self._parts[instruction.name]
                self._count.entries.append(Entry(instruction, part, self._cycles(instruction)))

    def _trips(self, loop: Instruction) -> int:
        for scope, trips in self._stated_trips.items():
            if loop.scopes[-2:] == [scope, "while"]:
                return trips
        return self._module.trips(loop)

    def _branch(self, conditional: Instruction) -> str:
        """The branch that runs, told by the scope after `cond/branch_N_fun` in its op names."""
        otherwise, then = conditional.called("branch_computations")
        depth = len(conditional.scopes) + 1
        instructions = self._module.computations[then]
        scopes = {each.scopes[depth] for each in instructions if len(each.scopes) > depth}
        return then if scopes & self._taken else otherwise

    def _part(self, instruction: Instruction) -> str:
        whole = [instruction, *self._module.inside(instruction)]
        opcodes = {each.opcode for each in whole}
        if opcodes & _COLLECTIVES:
            return "all_reduces"
        if "convolution" in opcodes or instruction.kernel in _MATMUL_KERNELS:
            return "matmuls"
        if instruction.opcode.endswith("-done"):
            return "matmuls"
        if any("attention" in each.scopes for each in whole):
            return "attention"
        # A layout change that the compiler adds has no scope, so it counts with its operand.
        is_layout_change = not instruction.scopes or instruction.opcode in _LAYOUT_CHANGES
        if is_layout_change and "attention" in map(self._parts.get, instruction.operands):
            return "attention"
        return "other"

    def _cycles(self, instruction: Instruction) -> float:
        if instruction.opcode.endswith("-start"):
            self._start_copy(instruction)
            return 0
        if instruction.opcode.endswith("-done"):
            return self._finish_copy(instruction.operands[0])
        if self._parts[instruction.name] == "all_reduces":
            size = sum(array.size for array in instruction.arrays)
            timing = Timing(cycles=self._collective_seconds(size) * self._clock.hertz)
        else:
            timing = self._timing(instruction)
        self._advance_copies(timing.cycles - timing.hbm_bytes / self._clock.bytes_per_cycle)
        return timing.cycles

    def _timing(self, instruction: Instruction) -> Timing:
        schedule = self._program.schedule(instruction)
        if schedule is None:
            is_scalar = all(array.size <= 8 for array in instruction.arrays)
            if is_scalar or (instruction.opcode == "custom-call" and not instruction.kernel):
                return Timing()  # It is in the top-level code, or only renames a buffer.
            raise FormatError(f"the compiler dumped no schedule for {instruction.name}")
        if schedule not in self._timings:
            operands = self._operands.get(instruction.kernel, {}) if instruction.kernel else None
            self._timings[schedule] = machine.run(schedule, operands, self._clock)
        return self._timings[schedule]

    def _start_copy(self, start: Instruction) -> None:
        """The result of `start` holds the source and the target. A slice moves the smaller."""
        if not start.opcode.startswith(("copy", "slice")):
            raise FormatError(f"{start.opcode} runs in the background, which is not modelled")
        ends = start.arrays[:2]
        size = min(array.size for array in ends) if any(array.in_hbm for array in ends) else 0
        self._copies[start.name] = size / self._clock.bytes_per_cycle

    def _advance_copies(self, idle_cycles: float) -> None:
        for name, needed in self._copies.items():
            spent = max(min(needed, idle_cycles), 0)
            self._copies[name] -= spent
            idle_cycles -= spent

    def _finish_copy(self, name: str) -> float:
        """The cycles spent waiting for a copy. Copies run in order, so earlier ones count too."""
        names = list(self._copies)
        waited = sum(self._copies[each] for each in names[: names.index(name) + 1])
        self._advance_copies(waited)
        del self._copies[name]
        return waited
