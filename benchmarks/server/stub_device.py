"""`jetllama serve` over a device that does no work, and takes a set time for each step.

usage: stub_device.py MILLISECONDS [SERVER FLAGS...]

All is real up to the packed arrays that a step would send.
"""

import sys
import time

import numpy as np

from jetllama.cli.main import main
from jetllama.engine.runner import Runner
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.step import HEADER_WORDS, SamplingOptions

_MASKED = HEADER_WORDS + SamplingOptions._fields.index("masked")
_TPU_PAGE_SIZE = 128
_OUTPUT_WORDS = 66  # A token and 32 candidates, and their logprobs.


class Output:
    """As with a device's array, reading it waits for its step."""

    def __init__(self, words: np.ndarray, ready_at: float) -> None:
        self._words = words
        self._ready_at = ready_at

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        time.sleep(max(self._ready_at - time.monotonic(), 0))
        return self._words


class StubDevice:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._busy_until = 0.0
        self._random = np.random.default_rng(0)

    def launch(self, _state: object, calls: list) -> list[Output]:
        """Forward passes run one after another, and each row gets a random token."""
        outputs = []
        for operation, rows, arrays in calls:
            self._busy_until = max(self._busy_until, time.monotonic())
            if operation == "Forward":
                self._busy_until += self._step_seconds
            elif operation == "Sample":
                words = np.zeros((rows, _OUTPUT_WORDS), np.int32)
                words[:, 0] = self._random.integers(1000, 20000, rows)
                if len(arrays) > 1:
                    self._obey_masks(words[:, 0], *arrays)
                outputs.append(Output(words, self._busy_until))
        return outputs

    def _obey_masks(self, tokens: np.ndarray, rows: np.ndarray, masks: np.ndarray) -> None:
        allowed = masks[np.arange(len(tokens)), tokens // 32] >> (tokens % 32) & 1
        for row in np.flatnonzero(rows[:, _MASKED] & (allowed == 0)):
            word = self._random.choice(np.flatnonzero(masks[row]))
            tokens[row] = 32 * word + int(masks[row, word]).bit_length() - 1


if __name__ == "__main__":
    Runner.launch = StubDevice(float(sys.argv[1]) / 1e3).launch
    PortableBackend.page_size = lambda *_: _TPU_PAGE_SIZE
    Runner.new_state = lambda _: object()
    Runner.step_programs = lambda _: []
    main(["serve", *sys.argv[2:]])
