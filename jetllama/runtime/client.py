"""What a server needs of an engine."""

from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jetllama.api.request import Request
from jetllama.runtime.input_processor import InputProcessor


class Driver(Protocol):
    """Answers requests through their sinks: our scheduler's loop, or JetStream's orchestrator."""

    input_processor: InputProcessor

    @property
    def live(self) -> bool:
        """Whether it still takes requests."""

    def submit(self, requests: Sequence[Request]) -> Awaitable[None] | None:
        """Takes all of the requests, or raises and takes none.

        A driver that cannot tell at once returns something to await, which raises if it took none.
        """

    def cancel(self, request: Request) -> None:
        """Stops work on a request, if it can. One that has ended is ignored."""

    def stats(self) -> "Stats":
        """Any thread may ask."""

    def close(self) -> None:
        """Stops for good."""


@dataclass
class Stats:
    """What the scheduler has done and is doing, for metrics. Replicas' figures add up."""

    live_replicas: int = 0
    stalled_replicas: int = 0
    waiting: int = 0
    transferring: int = 0  # These two are JetStream's queues after prefill, which we do not have.
    prefilled: int = 0
    slots: int = 0
    slots_used: int = 0
    pages: int = 0
    pages_used: int = 0
    programs: int = 0
    load_seconds: float = 0.0  # That reading the weights took.
    lora_slots: int = 0
    adapters: list[str] = field(default_factory=list)  # The names of those on the device.
    counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})


class Reporter(Protocol):
    def stats(self) -> Stats:
        """Any thread may ask."""


class AdapterInfo(NamedTuple):
    name: str
    size: int  # In bytes.
    on_device: bool
    used_at: float  # Seconds since 1970.


class Adapters(Protocol):
    """An engine's LoRA adapters, as asyncio code sees them."""

    async def describe(self) -> list[AdapterInfo]:
        """Those that are loaded."""

    async def change(self, name: str, path: str | None) -> None:
        """Loads one, or with no path unloads it."""
