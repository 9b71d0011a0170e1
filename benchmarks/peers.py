"""llama.cpp and CTranslate2, as a worker process for compare_peers.py.

usage: peers.py ENGINE MODEL_FOLDER WORK_FOLDER THREADS
Each line of stdin is [streams, context, steps]; each line out is tokens a second, of prefill if
`steps` is 0. It needs: pip install llama-cpp-python gguf ctranslate2 transformers torch
"""

import ctypes
import json
import random
import sys
import time
from pathlib import Path

LONGEST = 2304


def prompt(length: int) -> list[int]:
    return random.choices(range(1000, 20000), k=length)


class LlamaCpp:
    def __init__(self, kind: str, folder: Path, work: Path, threads: int) -> None:
        import hf_to_gguf
        import llama_cpp

        self.api = api = llama_cpp
        self.quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, None)
        api.llama_backend_init()
        full, path = work / "F16.gguf", work / f"{kind}.gguf"
        if not full.exists():
            hf_to_gguf.main(folder, full)
        if not path.exists():
            options = api.llama_model_quantize_default_params()
            options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
            api.llama_model_quantize(bytes(full), bytes(path), ctypes.byref(options))
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self.vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.threads, self.contexts, self.batch = threads, {}, api.llama_batch_init(LONGEST, 0, 1)

    def context(self, streams: int):
        if streams not in self.contexts:
            options = self.api.llama_context_default_params()
            options.n_ctx, options.n_batch, options.n_seq_max = (
                max(LONGEST, 256 * streams),
                LONGEST,
                streams,
            )
            options.n_threads = options.n_threads_batch = self.threads
            options.flash_attn_type = 0  # Off: on CPU it decodes long contexts more slowly.
            self.contexts[streams] = self.api.llama_init_from_model(self.model, options)
        return self.contexts[streams]

    def step(self, context, runs: list[list[int]], start: int) -> list[list[int]]:
        import numpy as np

        batch, count, ends = self.batch, 0, []
        for sequence, tokens in enumerate(runs):
            for position, token in enumerate(tokens, start):
                batch.token[count], batch.pos[count], batch.logits[count] = token, position, False
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                count += 1
            batch.logits[count - 1] = True
            ends.append(count - 1)
        batch.n_tokens = count
        assert self.api.llama_decode(context, batch) == 0
        rows = (self.api.llama_get_logits_ith(context, end) for end in ends)
        return [[int(np.ctypeslib.as_array(row, (self.vocab,)).argmax())] for row in rows]

    def rate(self, streams: int, length: int, steps: int) -> float:
        context = self.context(streams)
        self.api.llama_memory_clear(self.api.llama_get_memory(context), False)
        start = time.perf_counter()
        tokens = self.step(context, [prompt(length) for _ in range(streams)], 0)
        filled = time.perf_counter()
        for position in range(length, length + steps):
            tokens = self.step(context, tokens, position)
        return (
            streams * steps / (time.perf_counter() - filled) if steps else length / (filled - start)
        )


class CTranslate2:
    def __init__(self, kind: str, folder: Path, work: Path, threads: int) -> None:
        import ctranslate2

        path = work / f"ctranslate2-{kind}"
        if not path.exists():
            ctranslate2.converters.TransformersConverter(str(folder)).convert(
                str(path), quantization=kind
            )
        self.generator = ctranslate2.Generator(str(path), compute_type=kind, intra_threads=threads)
        self.words = json.loads((path / "vocabulary.json").read_text())

    def rate(self, streams: int, length: int, steps: int) -> float:
        prompts = [[self.words[token] for token in prompt(length)] for _ in range(streams)]
        times = {}
        start = time.perf_counter()
        self.generator.generate_batch(
            prompts,
            min_length=steps + 1,
            max_length=steps + 1,
            include_prompt_in_result=False,
            callback=lambda result: times.update({result.step: time.perf_counter()}),
        )
        first, last = min(times), max(times)
        return (
            streams * (last - first) / (times[last] - times[first])
            if steps
            else length / (times[first] - start)
        )


def main(engine: str, folder: str, work: str, threads: str) -> None:
    name, kind = engine.split()
    peer = {"llama.cpp": LlamaCpp, "CTranslate2": CTranslate2}[name](
        kind, Path(folder), Path(work), int(threads)
    )
    for line in sys.stdin:
        print("RATE", peer.rate(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
