"""llama.cpp's logits, for compare_accuracy.py. usage: llama_cpp_logits.py GGUF OUT < WINDOWS_AS_JSON"""

import json
import os
import sys

import llama_cpp
import numpy as np

CHUNK = 256  # As jetllama/analysis/evaluate.py cuts a window.


def main(file: str, out: str) -> None:
    windows = json.load(sys.stdin)
    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(
        file, n_ctx=len(windows[0]), n_threads_batch=threads, logits_all=True, verbose=False
    )
    with open(out, "wb") as logits:
        for window in windows:
            model.reset()
            model.eval(window[:-1])
            for start in range(0, len(window) - 1, CHUNK):
                np.save(logits, model.scores[: len(window) - 1][start : start + CHUNK])


if __name__ == "__main__":
    main(*sys.argv[1:])
