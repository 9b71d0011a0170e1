"""Runs a schedule: the scalar unit on real integers, and a queue of DMAs.

So every branch goes as it would on the chip, and every transfer has its real size. Vector work only
costs its cycles. A DMA starts a fixed latency after it is issued, or when the one before it ends if
that is later, and then moves at the full HBM bandwidth.
"""

import operator
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.tpu.cycles.schedule import (
    BRANCH_DELAY,
    FormatError,
    Operation,
    Schedule,
    branch_target,
)

_GRANULE_BYTES = 32  # A DMA's unit of size and of address.
_GRANULE_WORDS = _GRANULE_BYTES // 4
# Addresses are made up, so that each one tells which operand or allocation it points into.
# A pointer counts rows of 512 bytes, and the code shifts it by 4 for a DMA. But on v6e a pointer
# into HBM counts granules already. Spills and allocations lie above all operands, shifted or not.
_OPERAND_GRANULES = 1 << 24
_OPERAND_ROWS = _OPERAND_GRANULES >> 4
_FIRST_SPILL, _SPILL_SIZE = 0x4400_0000, 1 << 8  # With scalar memory full, registers spill to HBM.
_FIRST_ALLOCATION, _ALLOCATION_SIZE = 0x4800_0000, 1 << 19
_SEMAPHORE_MODE_BITS = 0xC000
_MAX_BUNDLES = 10**8

Value = Callable[[], int]
Action = Callable[[], None]
Operands = Mapping[int, Sequence[int]]  # Each operand's words, by its index in the call.


class HangError(Exception):
    """The kernel would never end on a chip, or would leave a DMA running."""


@dataclass(frozen=True)
class Clock:
    hertz: float
    bandwidth: float  # HBM bandwidth, in bytes per second.
    dma_latency: float  # The assumed latency of a DMA, in seconds.

    @property
    def bytes_per_cycle(self) -> float:
        return self.bandwidth / self.hertz


@dataclass
class Timing:
    cycles: float = 0
    bundles: int = 0  # The cycles if no DMA were ever waited for.
    hbm_bytes: int = 0
    # What the scalar unit copied out, by the result's index and then by word.
    results: dict[int, dict[int, int]] = field(default_factory=dict)


def _signed(x: int) -> int:
    return (x + 2**31) % 2**32 - 2**31


def _unsigned(x: int) -> int:
    return x % 2**32


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "sadd": operator.add,
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: a * b >> 32,
    "sc": lambda a, b: (a + b) >> 32,  # The carry of an addition.
    "smin": min,
    "smax": max,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "sshll": lambda a, n: a << min(_unsigned(n), 32),
    "sshra": lambda a, n: _signed(a) >> min(_unsigned(n), 32),
    "sshrl": lambda a, n: _unsigned(a) >> min(_unsigned(n), 32),
    "sclz": lambda a: 32 - _unsigned(a).bit_length(),
    "por": lambda a, b: a or b,
    "pnand": lambda a, b: not (a and b),
    "pneg": operator.not_,
    "scalar_select": lambda condition, a, b: a if condition else b,
    "scalar_lea": operator.add,
    "smov": int,
    "pmov": int,
    "int_to_ptr": int,
}
_WITHOUT_EFFECT = ("sphi", "pphi", "shalt", "sfence", "set", "snop", "compiler", "trace")


def _is_scalar(operation: Operation) -> bool:
    return operation.opcode == "vsyncadd" or not operation.opcode.startswith(
        ("v", *_WITHOUT_EFFECT)
    )


def _register(name: str) -> str:
    """`%s123_s7` is value 123, which lives in register s7."""
    return name.strip().rpartition("_")[2]


def _split_operands(operation: Operation) -> tuple[str | None, list[str]]:
    """The predicate that guards the operation, and the operation's operands."""
    guard = re.search(r"\((!?%p\w+)(?:, [^)]*)?\)", operation.operands)
    text = re.sub(r"\(!?%p[^)]*\)|\[(thread|resolvable)[^\]]*\]", "", operation.operands)
    if operation.opcode == "sst":  # No comma separates its address from its value.
        text = re.sub(r"\] +(?=[%\d])", "], ", text)
    text = re.sub(r"(?<=\w) \[#\w+\]", "", text)  # A note of what a pointer points into.
    return guard[1] if guard else None, [term.strip() for term in text.split(",") if term.strip()]


class _DmaQueue:
    def __init__(self, clock: Clock, timing: Timing) -> None:
        self._clock, self._timing = clock, timing
        self._busy_until = 0.0
        # For each semaphore, when each of its transfers ends, and how many granules that signals.
        self._signals: dict[int, deque[tuple[float, int]]] = defaultdict(deque)

    def start(self, semaphore: int, granules: int, uses_hbm: bool) -> None:
        end = self._timing.cycles
        if uses_hbm and granules:
            size = granules * _GRANULE_BYTES
            start = max(self._busy_until, end + self._clock.dma_latency * self._clock.hertz)
            end = self._busy_until = start + size / self._clock.bytes_per_cycle
            self._timing.hbm_bytes += size
        self._signals[semaphore & ~_SEMAPHORE_MODE_BITS].append((end, granules))

    def wait(self, semaphore: int, granules: int) -> None:
        signals = self._signals[semaphore]
        while granules > 0:
            if not signals:
                raise HangError("the kernel waits for a DMA that was never started")
            end, size = signals.popleft()
            self._timing.cycles = max(self._timing.cycles, end)
            granules -= size
            if granules < 0:
                signals.appendleft((end, -granules))

    def check_empty(self) -> None:
        if any(size for signals in self._signals.values() for _, size in signals):
            raise HangError("the kernel ends without waiting for one of its DMAs")


class _Machine:
    """Each operation is decoded once, into a function that carries it out."""

    def __init__(self, operands: Operands | None, clock: Clock, hbm_in_rows: bool) -> None:
        self.timing = Timing()
        self.dmas = _DmaQueue(clock, self.timing)
        self.registers: dict[str, int] = defaultdict(int)
        self.writes: dict[str, int] = {}  # Register writes, applied when their bundle ends.
        self.branch: int | None = None
        self._operands = operands
        self._hbm_in_rows = hbm_in_rows
        self._declarations: dict[int, str] = {}  # Each operand's shape and kind, by its index.
        self._spilled: dict[int, list[int]] = {}  # Spilled words, by address in HBM.
        self._results: dict[int, int] = {}  # A result's index, by its index among the operands.
        self._smem: dict[int, int] = defaultdict(int)
        self._allocations: dict[str, int] = {}
        self._divider: deque[int] = deque()

    def _value(self, term: str) -> Value:
        term = term.replace("smem:", "").strip("[] ")
        if " + " in term:
            first, second = map(self._value, term.split(" + ", 1))
            return lambda: first() + second()
        if term.startswith("!"):
            opposite = self._value(term[1:])
            return lambda: not opposite()
        if term.startswith("%"):
            registers, register = self.registers, _register(term)
            return lambda: registers[register]
        if term.startswith("#"):
            if term.endswith("_spill"):
                address = _FIRST_SPILL + len(self._allocations) * _SPILL_SIZE
            else:
                address = _FIRST_ALLOCATION + len(self._allocations) * _ALLOCATION_SIZE
            constant = self._allocations.setdefault(term, _signed(address))
        elif re.fullmatch(r"\$?-?(0x[0-9a-f]+|\d+)", term):
            constant = _signed(int(term.lstrip("$"), 0))
        else:
            constant = 0  # A float, which no address or loop bound depends on.
        return lambda: constant

    def decode(self, operation: Operation) -> Action:
        guard, terms = _split_operands(operation)
        action = self._decode_unguarded(operation, terms)
        if guard is None:
            return action
        holds = self._value(guard)
        return lambda: action() if holds() else None

    def _decode_unguarded(self, operation: Operation, terms: list[str]) -> Action:
        opcode, register = operation.opcode, _register(operation.result)
        kind = opcode.split(".")[0]
        if kind == "inlined_call_operand":
            return self._bind_operand(operation, register)
        if kind == "sbr":
            target = branch_target(operation)
            return lambda: setattr(self, "branch", target)
        if kind == "dma" and opcode != "dma.done.wait":
            return self._decode_dma(opcode, terms)
        if kind in ("int_to_ptr", "smov") and _register(terms[0]) == register:
            return lambda: None  # The move only renames a register that this bundle may write.
        values = [self._value(term) for term in terms]
        if opcode == "dma.done.wait":
            return lambda: self.dmas.wait(values[0](), values[1]())
        if kind == "vsyncadd":  # A copy within VMEM signals by hand. A wait's own is negative.
            return lambda: self.dmas.start(values[0](), max(values[1](), 0), uses_hbm=False)
        if kind == "sst":
            return lambda: self._smem.__setitem__(values[0](), values[1]())
        if kind == "sdivrem":
            return lambda: self._divide(opcode, values[0](), values[1]())
        result = self._decode_result(opcode, values)
        return lambda: self.writes.__setitem__(register, result())

    def _decode_result(self, opcode: str, values: list[Value]) -> Value:
        kind = opcode.split(".")[0]
        if kind == "sld":
            return lambda: self._smem[values[0]()]
        if opcode == "spop.drf":
            return self._divider.popleft
        if kind == "spop" or ".f32" in opcode:  # A vector's value or a float, which is not known.
            return lambda: 0
        function = (
            getattr(operator, opcode.split(".")[1]) if kind == "scmp" else _ARITHMETIC.get(kind)
        )
        if function is None:
            raise FormatError(f"the scalar operation {opcode} is not known")
        cast = _unsigned if ".u32" in opcode else _signed
        return lambda: _signed(int(function(*[cast(value()) for value in values])))

    def _divide(self, opcode: str, dividend: int, divisor: int) -> None:
        quotient, remainder = divmod(_unsigned(dividend), _unsigned(divisor) or 1)
        if "Div" in opcode:
            self._divider.append(quotient)
        if "Rem" in opcode:
            self._divider.append(remainder)

    def _bind_operand(self, operation: Operation, register: str) -> Action:
        """Binds a scalar by value and an array by address. XLA's own operands have index -1."""
        index = int(re.findall(r" index: (-?\d+)", operation.operands)[0])
        if result := re.search(r"kind: output, result: (\d*)", operation.operands):
            self._results[index] = int(result[1] or 0)
        self._declarations[index] = operation.operands
        memory = operation.opcode.partition(".")[2]
        in_granules = memory == "hbm" and not self._hbm_in_rows
        value = (index + 1) * (_OPERAND_GRANULES if in_granules else _OPERAND_ROWS)
        if memory == "<no":
            value = next(iter(self._words(index)), 0)
        elif memory == "smem":
            self._smem.update(enumerate(map(int, self._words(index)), value))
        return lambda: self.registers.__setitem__(register, int(value))

    def _words(self, operand: int) -> Sequence[int]:
        """An operand's words. An unknown input raises: zero lengths would count as no work."""
        if self._operands is None:
            return ()
        is_needed = re.search(r"shape: s32\[.*kind: input", self._declarations[operand])
        if is_needed and operand not in self._operands:
            raise FormatError(f"the kernel reads its operand {operand}, whose integers are unknown")
        return self._operands.get(operand, ())

    def _decode_dma(self, opcode: str, terms: list[str]) -> Action:
        named = dict(term.split("=", 1) for term in terms if "=" in term)
        granules = self._value(named["size_in_granules"])
        semaphore = self._value(named["dst_syncflagno"])
        source, target = self._value(terms[0]), self._value(terms[2])

        def start() -> None:
            self.dmas.start(semaphore(), granules(), uses_hbm="hbm" in opcode)
            if opcode.endswith("to_smem"):
                self._copy_in(source(), target(), granules() * _GRANULE_WORDS, "hbm" in opcode)
            elif opcode.startswith("dma.smem"):
                self._copy_out(source(), target(), granules() * _GRANULE_WORDS)

        return start

    def _locate(self, address: int) -> tuple[int, int]:
        """The operand that a DMA's address points into, and the word."""
        operand, granule = divmod(_unsigned(address), _OPERAND_GRANULES)
        return operand - 1, granule * _GRANULE_WORDS

    def _copy_in(self, source: int, target: int, words: int, from_hbm: bool) -> None:
        operand, first = self._locate(source)
        data: Sequence[int] = ()  # What the vector unit has made is not known.
        if source in self._spilled:
            data = self._spilled[source]
        elif operand in self._declarations:
            data = self._words(operand)[first : first + words]
        elif from_hbm:
            raise FormatError("a DMA into scalar memory reads from none of the operands")
        self._smem.update(enumerate(map(int, data), target))

    def _copy_out(self, source: int, target: int, words: int) -> None:
        operand, first = self._locate(target)
        data = [self._smem[source + word] for word in range(words)]
        if operand in self._results:
            result = self.timing.results.setdefault(self._results[operand], {})
            result.update(enumerate(data, first))
        else:
            self._spilled[target] = data


def run(schedule: Schedule, operands: Operands | None, clock: Clock) -> Timing:
    """Times a schedule. `operands` must have every int32 input that the scalar unit reads.

    With None they all read as zero, which suits XLA's fusions: their trip counts come from shapes.
    """
    opcodes = {operation.opcode for bundle in schedule.bundles for operation in bundle}
    machine = _Machine(operands, clock, hbm_in_rows="int_to_ptr.hbm" in opcodes)
    timing = machine.timing
    code = [[machine.decode(op) for op in bundle if _is_scalar(op)] for bundle in schedule.bundles]
    at = 0
    jumps: dict[int, int] = {}  # Where to go after a bundle, for branches still in their delay.
    while at < len(code):
        timing.bundles += 1
        timing.cycles += 1
        if code[at]:
            for action in code[at]:
                action()
            machine.registers.update(machine.writes)
            machine.writes.clear()
            if machine.branch is not None:
                jumps[at + BRANCH_DELAY], machine.branch = machine.branch, None
                if timing.bundles > _MAX_BUNDLES:
                    raise HangError("the kernel does not end")
        at = jumps.pop(at, at + 1)
    machine.dmas.check_empty()
    return timing
