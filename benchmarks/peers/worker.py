"""llama.cpp, ik_llama.cpp and CTranslate2, as a worker process for compare_peers.py.

usage: worker.py ENGINE MODEL_FOLDER WORK_FOLDER THREADS
Each line of stdin is [streams, context, steps, sampled]; each line out is tokens a second, of prefill
if `steps` is 0. It needs: pip install llama-cpp-python gguf ctranslate2 transformers torch ml_dtypes
"""

import ctypes
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

LONGEST = 4352
TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.95


def prompt(length: int) -> list[int]:
    return random.choices(range(1000, 20000), k=length)


def gguf_file(folder: Path, work: Path, kind: str) -> Path:
    import hf_to_gguf
    import llama_cpp as api

    full, path = work / "F16.gguf", work / f"{kind}.gguf"
    if not (path.exists() or full.exists()):
        hf_to_gguf.main(folder, full)
    if not path.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
        api.llama_model_quantize(bytes(full), bytes(path), ctypes.byref(options))
    return path


class LlamaCpp:
    def __init__(self, folder: Path, work: Path, threads: int, kind: str) -> None:
        import llama_cpp

        self.api = api = llama_cpp
        self.quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, None)
        api.llama_backend_init()
        path = gguf_file(folder, work, kind)
        self.sampler = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        for stage in (
            api.llama_sampler_init_top_k(TOP_K),
            api.llama_sampler_init_top_p(TOP_P, 1),
            api.llama_sampler_init_temp(TEMPERATURE),
            api.llama_sampler_init_dist(0),
        ):
            api.llama_sampler_chain_add(self.sampler, stage)
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self.vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.threads = threads
        self.contexts, self.batch = {}, api.llama_batch_init(LONGEST, 0, 1)

    def context(self, streams: int, length: int):
        """Holds a prompt for each stream, and nothing after it."""
        if (streams, length) not in self.contexts:
            options = self.api.llama_context_default_params()
            options.n_ctx = streams * (length + 256) if length else LONGEST
            options.n_seq_max = streams
            options.n_batch = LONGEST
            options.n_threads = options.n_threads_batch = self.threads
            self.contexts[streams, length] = self.api.llama_init_from_model(self.model, options)
            if length:
                self.step(self.contexts[streams, length], [prompt(length)] * streams, 0)
        context = self.contexts[streams, length]
        if not self.api.llama_memory_seq_rm(self.api.llama_get_memory(context), -1, length, -1):
            raise RuntimeError("llama.cpp did not rewind its cache")
        return context

    def step(
        self, context, runs: list[list[int]], start: int, sampled: bool = False
    ) -> list[list[int]]:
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
        if sampled:
            return [[self.api.llama_sampler_sample(self.sampler, context, end)] for end in ends]
        rows = (self.api.llama_get_logits_ith(context, end) for end in ends)
        return [[int(np.ctypeslib.as_array(row, (self.vocab,)).argmax())] for row in rows]

    def rate(self, streams: int, length: int, steps: int, sampled: bool) -> float:
        context, start = self.context(streams, length if steps else 0), time.perf_counter()
        if not steps:
            self.step(context, [prompt(length)], 0)
            return length / (time.perf_counter() - start)
        tokens = [prompt(1) for _ in range(streams)]
        for position in range(length, length + steps):
            tokens = self.step(context, tokens, position, sampled)
        return streams * steps / (time.perf_counter() - start)


class IkLlamaCpp:
    """Its own benchmark program, which chooses no tokens, and so is not charged for sampling."""

    def __init__(self, folder: Path, work: Path, threads: int, kind: str, cache: str) -> None:
        program = Path(os.environ["IK_LLAMA_BUILD"], "bin", "llama-batched-bench").absolute()
        self.work = work
        self.command = [program, "-m", gguf_file(folder, work, kind), "-t", threads, "-tb", threads]
        self.command += ["-rtr", "-fa", "on", "-ctk", cache, "-ctv", cache]

    def rate(self, streams: int, length: int, steps: int, sampled: bool) -> float:
        sizes = [
            "-c",
            streams * (length + steps) + 256,
            "-npp",
            length,
            "-ntg",
            steps or 1,
            "-npl",
            streams,
        ]
        done = subprocess.run(
            list(map(str, self.command + sizes)),
            cwd=self.work,  # It leaves a log there.
            capture_output=True,
            text=True,
            check=True,
        )
        *_, row = re.findall(r"^\|\s*\d.*", done.stdout + done.stderr, re.MULTILINE)
        _, _, _, _, _, _, prefill, _, decode, *_ = row.split("|")
        return float(decode if steps else prefill)


class CTranslate2:
    def __init__(self, folder: Path, work: Path, threads: int, kind: str) -> None:
        import ctranslate2

        path = work / f"ctranslate2-{kind}"
        if not path.exists():
            ctranslate2.converters.TransformersConverter(str(folder)).convert(
                str(path), quantization=kind
            )
        self.generator = ctranslate2.Generator(str(path), compute_type=kind, intra_threads=threads)
        self.words = json.loads((path / "vocabulary.json").read_text())

    def rate(self, streams: int, length: int, steps: int, sampled: bool) -> float:
        prompts = [[self.words[token] for token in prompt(length)] for _ in range(streams)]
        times = {}
        start = time.perf_counter()
        self.generator.generate_batch(
            prompts,
            min_length=steps + 1,
            max_length=steps + 1,
            sampling_topk=TOP_K if sampled else 1,
            sampling_topp=TOP_P if sampled else 1,
            sampling_temperature=TEMPERATURE if sampled else 1,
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
    name, *settings = engine.split()
    make = {"llama.cpp": LlamaCpp, "ik_llama.cpp": IkLlamaCpp, "CTranslate2": CTranslate2}[name]
    peer = make(Path(folder), Path(work), int(threads), *settings)
    for line in sys.stdin:
        print("RATE", peer.rate(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
