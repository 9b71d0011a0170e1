"""The one interface to an engine, wherever it runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from jetllama.api.outputs import Sink
from jetllama.api.request import Request
from jetllama.runtime.input_processor import InputProcessor

T = TypeVar("T")


@dataclass
class Stats:
    """What the scheduler has done and is doing, for metrics. Replicas' figures add up."""

    live_replicas: int = 0
    stalled_replicas: int = 0
    unfinished: int = 0  # Sequences that have been submitted and have not ended.
    waiting: int = 0
    transferring: int = 0  # These two are JetStream's queues after prefill, which we do not have.
    prefilled: int = 0
    slots: int = 0
    slots_used: int = 0
    page_size: int = 0
    pages: int = 0
    pages_used: int = 0
    host_pages: int = 0
    host_pages_used: int = 0
    programs: int = 0
    load_seconds: float = 0.0  # Spent reading the weights.
    lora_slots: int = 0
    weight_version: int = 0
    adapters: list[str] = field(default_factory=list)  # The names of the adapters on the device.
    replaced_kernels: list[str] = field(default_factory=list)  # They failed their test.
    counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Stats") -> "Stats":
        total = Stats(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})
        total.page_size = max(self.page_size, other.page_size)
        total.weight_version = max(self.weight_version, other.weight_version)
        return total


class AdapterInfo(NamedTuple):
    name: str
    size: int  # In bytes.
    on_device: bool
    used_at: float  # Seconds since 1970.


class EngineClient(Protocol):
    """An engine in this process (`LocalClient`) or in another (`RemoteClient`), or JetStream's.

    Only `close` may block. Whatever can be refused returns a future, which raises the refusal.
    """

    input_processor: InputProcessor

    @property
    def live(self) -> bool:
        """Whether the engine still takes requests."""

    def submit(self, requests: Sequence[Request], sink: Sink) -> Future[None]:
        """Takes all of one tenant's requests, or none of them. Their outputs go to `sink`."""

    def cancel(self, request: Request) -> None:
        """Stops work on a request, if it can. One that has ended is ignored."""

    def list_adapters(self) -> Future[list[AdapterInfo]]:
        """Describes the LoRA adapters that requests may name."""

    def change_adapter(self, name: str, path: str | None) -> Future[None]:
        """Loads a LoRA adapter, or with no path unloads it."""

    def update_weights(self, path: str) -> Future[int]:
        """Replaces the weights with a checkpoint's, and gives their version."""

    def stats(self) -> Stats:
        """The latest figures. Any thread may ask."""

    def close(self) -> None:
        """Stops the engine for good."""


def run_now(work: Callable[[], T]) -> Future[T]:
    """Does quick work at once, for a caller that expects a future."""
    future: Future[T] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
