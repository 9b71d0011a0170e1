"""Traces an engine's first steps. A trace is held in memory, so it cannot run for ever."""

import atexit
import logging
import os

import jax

from jetllama.errors import ConfigError, flag

logger = logging.getLogger(__name__)
_STEPS = 100


class Profiler:
    def __init__(self, folder: str) -> None:
        self._folder, self._steps = os.path.expanduser(folder), 0
        try:
            if "://" not in folder:
                os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"cannot create {flag('profile_dir', folder)}: {error.strerror}"
            ) from error

    def step(self, previous_result: jax.Array) -> None:
        self._steps += 1
        if self._steps == 1:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            jax.profiler.start_trace(self._folder, profiler_options=options)
            atexit.register(self._stop)
        elif self._steps == _STEPS + 1:
            previous_result.block_until_ready()
            self._stop()

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        jax.profiler.stop_trace()
        logger.info("Wrote a trace to %s", self._folder)
