"""What a server needs of an engine, and how one is started from a config."""

from collections.abc import Sequence
from typing import Protocol

from jetllama.engine import cluster
from jetllama.engine.config import EngineConfig
from jetllama.engine.source import Source
from jetllama.runtime.intake import Intake
from jetllama.runtime.loop import EngineLoop
from jetllama.scheduler.request import Request


class Driver(Protocol):
    """Answers requests through their sinks: our scheduler's loop, or JetStream's orchestrator."""

    intake: Intake

    @property
    def live(self) -> bool:
        """Whether it still takes requests."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Takes all of the requests, or raises and takes none."""

    def cancel(self, request: Request) -> None:
        """Stops work on a request, if it can. One that has ended is ignored."""

    def close(self) -> None:
        """Stops for good."""


def start_loop(
    config: EngineConfig, *, max_queue: int | None = None, clustered: bool = False
) -> EngineLoop:
    """Loads the model and starts its loop, which is not yet warmed up.

    With `clustered`, this process has joined other hosts, and leads them.
    """
    source = Source.open(config)
    tokenizer = source.tokenizer()  # First, since a bad one is found faster than weights are read.
    runner = cluster.load(source) if clustered else source.load(source.layout())
    return EngineLoop(runner, tokenizer, max_queue)
