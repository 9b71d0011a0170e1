"""The bytes of HBM that one launch reads and writes.

A launch is charged once for each byte that it touches. So caches on the chip are taken to catch
every repeated read within a launch, and nothing between launches.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.gpu.hlo import Program, attribute, byte_count, element_count
from benchmarks.tpu.cycles.hlo import Instruction

_VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_WORK = _VIEWS | {"after-all", "add-dependency", "async-done", "copy-done"}
# Opcodes that read no more elements of an operand than are wanted of their result.
_SELECTING = {"slice", "dynamic-slice", "gather", "broadcast"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}\)")


class Traffic(NamedTuple):
    read: float
    written: float


@dataclass(frozen=True)
class CacheUse:
    """The shares of each array of the KV cache that a step must read, and must write."""

    read: float
    written: float


def _target(instruction: Instruction) -> str:
    return attribute(instruction, "custom_call_target").strip('"')


def is_launch(instruction: Instruction) -> bool:
    return instruction.opcode not in _NO_WORK and _target(instruction) != "AllocateBuffer"


def _behind_bitcasts(program: Program, instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        (instruction,) = program.operands(instruction)
    return instruction


def _outputs(program: Program, computation: str) -> list[Instruction]:
    root = program.roots[computation]
    outputs = program.operands(root) if root.opcode == "tuple" else [root]
    return [_behind_bitcasts(program, output) for output in outputs]


def _update(program: Program, instruction: Instruction) -> Instruction:
    return program.operands(instruction)[_UPDATE_OPERAND[instruction.opcode]]


def _operand_shares(
    program: Program, instruction: Instruction, share: float, in_place: bool
) -> list[float]:
    """How much of each operand is read to make this share of the instruction's result."""
    operands = program.operands(instruction)
    shares = [share] * len(operands)
    if in_place:
        combiners = [program.roots[name] for name in instruction.called("to_apply")]
        reads_old = any(root.opcode != "parameter" for root in combiners)
        updated = element_count(_update(program, instruction)) / element_count(instruction)
        shares[0] = updated if reads_old else 0
    elif instruction.opcode in _SELECTING:
        shares[0] = min(1, share * element_count(instruction) / element_count(operands[0]))
    elif instruction.opcode == "fusion":
        shares = _parameter_shares(program, instruction.called("calls")[0], share, [])
    elif instruction.opcode in ("dot", "concatenate", "pad"):
        shares = [1] * len(operands)
    return shares


def _parameter_shares(
    program: Program, computation: str, share: float, in_place: list[Instruction]
) -> list[float]:
    """Works back from a fusion's result. Two readers of an array are taken to want other parts."""
    wanted: dict[str, float] = defaultdict(float, {program.roots[computation].name: share})
    for instruction in reversed(program.computations[computation]):
        own = min(1, wanted[instruction.name])
        shares = _operand_shares(program, instruction, own, instruction in in_place)
        for name, part in zip(instruction.operands, shares):
            wanted[name] += part
    return [min(1, wanted[each.name]) for each in program.parameters(computation)]


def _fusion(program: Program, fusion: Instruction) -> Traffic:
    (computation,) = fusion.called("calls")
    outputs = _outputs(program, computation)
    in_place = [
        output
        for output in outputs
        if output.opcode in _UPDATE_OPERAND
        and _behind_bitcasts(program, program.operands(output)[0]).opcode == "parameter"
    ]
    by_operand: dict[Instruction, float] = defaultdict(float)  # One may be passed twice.
    shares = _parameter_shares(program, computation, 1, in_place)
    for operand, share in zip(program.operands(fusion), shares):
        by_operand[operand] += share
    return Traffic(
        read=sum(min(1, share) * byte_count(operand) for operand, share in by_operand.items()),
        written=sum(
            byte_count(_update(program, each) if each in in_place else each) for each in outputs
        ),
    )


def cache_arrays(program: Program) -> set[str]:
    """The names of the KV cache's arrays, of views of them, and of their updated forms."""
    sizes: dict[str, set[int]] = defaultdict(set)  # Of the cache's arrays in each result.

    def follow(computation: str) -> None:
        for instruction in program.computations[computation]:
            passed = set().union(*(sizes[name] for name in instruction.operands))
            sizes[instruction.name] |= passed & {array.size for array in instruction.arrays}
            for role in ("body", "branch_computations", "true_computation", "false_computation"):
                for called in instruction.called(role):
                    sizes[program.parameters(called)[0].name] |= passed
                    follow(called)

    for parameter in program.parameters(program.entry):
        if parameter.name.startswith("kv_cache"):
            sizes[parameter.name].add(byte_count(parameter))
    follow(program.entry)
    return {name for name, found in sizes.items() if found}


def _mosaic_call(program: Program, call: Instruction, cache: set[str], use: CacheUse) -> Traffic:
    aliases = {
        int(operand): int(result or 0) for result, operand in _ALIAS.findall(call.attributes)
    }
    read, written = 0.0, [float(array.size) for array in call.arrays]
    for index, operand in enumerate(program.operands(call)):
        if operand.name not in cache:
            read += byte_count(operand)
        elif index in aliases:
            written[aliases[index]] *= use.written
        else:
            read += use.read * byte_count(operand)
    return Traffic(read, sum(written))


def traffic(program: Program, launch: Instruction, cache: set[str], use: CacheUse) -> Traffic:
    """`cache` is the program's `cache_arrays`."""
    if launch.opcode == "fusion":
        return _fusion(program, launch)
    if _target(launch).startswith("mosaic_gpu"):
        return _mosaic_call(program, launch, cache, use)
    in_place = launch.opcode in _UPDATE_OPERAND
    shares = _operand_shares(program, launch, 1, in_place)
    read = sum(share * byte_count(each) for share, each in zip(shares, program.operands(launch)))
    if _target(launch).startswith("__cublas") or launch.opcode == "copy-start":
        return Traffic(read, launch.arrays[0].size)  # The other results are bookkeeping.
    return Traffic(read, byte_count(_update(program, launch) if in_place else launch))
