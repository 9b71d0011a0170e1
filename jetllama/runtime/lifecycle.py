"""Changes for which an engine must stand still: new weights, going to sleep and waking up."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from jetllama.engine.devices import (
    apart_from_callers_settings,
    refuse_forked_process,
    return_freed_memory,
)
from jetllama.engine.new_weights import WeightSource
from jetllama.errors import UnavailableError
from jetllama.runtime.loop import EngineLoop

_SECONDS_BETWEEN_STALL_CHECKS = 1.0


class Lifecycle:
    """Any thread may use it. Changes take turns, and each waits for the running requests to end."""

    def __init__(
        self, loops: Sequence[EngineLoop], submitting: AbstractContextManager[Any]
    ) -> None:
        """A call's requests are given to the loops under the lock `submitting`."""
        self._loops = loops
        self._submitting = submitting
        self._changing = threading.Lock()
        self._is_asleep = False

    def check_awake(self) -> None:
        if self._is_asleep:
            raise UnavailableError("the engine is asleep; call wake_up() first")

    def update_weights(self, source: WeightSource) -> int:
        """Returns the new version. No replica changes unless all of them can."""
        with self._change() as loops:
            self.check_awake()
            version = loops[0].weight_version + 1
            has_room = all(loop.runner.can_read_weights_while_serving() for loop in loops)
            models = [loop.runner.read_weights(source) for loop in loops] if has_room else []
            self._pause(loops)
            try:
                if not has_room:  # The cache is about to be emptied anyway.
                    for loop in loops:
                        loop.free_cache()
                    models = [loop.runner.read_weights(source) for loop in loops]
                for loop, model in zip(loops, models):
                    loop.swap_weights(model, version)
            finally:
                self._resume(loops)
            return version

    def sleep(self, offload_weights: bool) -> None:
        with self._change() as loops:
            self.check_awake()
            self._is_asleep = True  # First, so that later calls are refused and not held.
            self._pause(loops)
            try:
                for loop in loops:
                    loop.free_cache()
                    for runner in loop.runners if offload_weights else ():
                        runner.offload_weights()
                return_freed_memory()
            except BaseException:
                self._wake_up(loops)
                raise

    def wake_up(self) -> None:
        with self._change() as loops:
            if self._is_asleep:
                self._wake_up(loops)

    @contextmanager
    def _change(self) -> Iterator[list[EngineLoop]]:
        """Gives the loops that still run."""
        refuse_forked_process()
        with self._changing, apart_from_callers_settings():
            if not (loops := [loop for loop in self._loops if loop.live]):
                raise UnavailableError("the engine has stopped")
            yield loops

    def _pause(self, loops: Sequence[EngineLoop]) -> None:
        """Waits for the running requests to end. If it raises, the loops go on as they were."""
        try:
            # Under the lock, a call is before the pause on every replica, or after it.
            with self._submitting:
                drains = [loop.pause() for loop in loops]
            while wait(drains, _SECONDS_BETWEEN_STALL_CHECKS).not_done:
                if any(loop.stalled for loop in loops):  # It would hold up the others for ever.
                    raise UnavailableError("a step has stalled, so nothing was changed")
            if not all(loop.live for loop in loops):
                raise UnavailableError(
                    "the engine or a replica has stopped, so nothing was changed"
                )
        except BaseException:
            self._resume(loops)
            raise

    def _resume(self, loops: Sequence[EngineLoop]) -> None:
        for loop in loops:
            loop.resume()
        self._is_asleep = False

    def _wake_up(self, loops: Sequence[EngineLoop]) -> None:
        """If memory is short, this raises and the engine stays asleep."""
        for loop in loops:
            for runner in loop.runners:
                runner.restore_weights()
            loop.allocate_cache()
        self._resume(loops)
