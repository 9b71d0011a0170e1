"""How many prefilled prompts JetStream's orchestrator can keep on an engine's devices.

Each waits in pages of its own, outside the KV cache, until a slot is free. A burst of requests
fills every queue, so the memory plan must have room for them all.
"""

from enum import Enum, auto

_TRANSFER_QUEUE = 4  # The length of the queue after prefill, on the prefill devices.
_HELD_BY_THREADS = 2  # The threads at both ends of a queue each hold one more.
_INTERLEAVED_PREFIXES = 5  # Two queues of one, and three threads.


def generate_queue(slots: int) -> int:
    """The length of the queue on devices that only generate."""
    return max(1, slots // 3)


class Role(Enum):
    """What an engine's devices do for the orchestrator."""

    INTERLEAVED = auto()
    PREFILL = auto()
    GENERATE = auto()
    UNKNOWN = auto()

    def queued_prefixes(self, slots: int) -> int:
        counts = {
            Role.INTERLEAVED: _INTERLEAVED_PREFIXES,
            Role.PREFILL: _TRANSFER_QUEUE + _HELD_BY_THREADS,
            Role.GENERATE: generate_queue(slots) + _HELD_BY_THREADS,
        }
        return counts.get(self, max(counts.values()))
