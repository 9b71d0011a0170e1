"""Compares random requests alone and batched. Each instruction set needs its own process.

python -m tests.engine.batch_invariance FOLDER FLAGS_AS_JSON
"""

import json
import sys

import numpy as np

from jetllama import LLM, SamplingParams
from jetllama.kernels.cpu import library

ROUNDS = 4


def random_request(random, prefix, adapters):
    """A request whose prompt begins with part of `prefix`, so that the prefix cache gets hits."""
    prompt = (
        prefix[: random.integers(0, len(prefix))]
        + random.integers(2, 300, random.integers(1, 30)).tolist()
    )
    options = {
        "max_tokens": int(random.integers(1, 12)),
        "temperature": float(random.choice([0, 1])),
        "top_p": float(random.choice([1, 0.8])),
        "repetition_penalty": float(random.choice([1, 1, 1.3])),
        "prompt_logprobs": 1 if random.random() < 0.2 else None,
    }
    return prompt, options, random.choice([None, *adapters])


def answers(llm, requests, salts):
    params = [
        SamplingParams(**options, seed=1, logprobs=3, ignore_eos=True, cache_salt=salt)
        for (_, options, _), salt in zip(requests, salts)
    ]
    prompts, _, adapters = zip(*requests)
    return llm.generate(prompts, params, lora=list(adapters))


def main(folder, flags):
    flags = {"batch_size": 8, "max_batch_tokens": 32, "max_cache_length": 128, **json.loads(flags)}
    random = np.random.default_rng(0)
    compared = hits = 0
    with LLM(folder, **flags) as llm:
        for number in range(ROUNDS):
            prefix = random.integers(2, 300, 70).tolist()
            requests = [random_request(random, prefix, flags.get("lora", ())) for _ in range(12)]
            mixed = answers(llm, requests, [None] * len(requests))
            for index, (request, among_others) in enumerate(zip(requests, mixed)):
                (alone,) = answers(llm, [request], [f"{number} {index}"])
                assert alone.outputs == among_others.outputs, request
                assert alone.prompt_logprobs == among_others.prompt_logprobs, request
                compared += 1
                hits += among_others.cached_tokens > 0
    print(json.dumps({"instruction_set": library.load(), "compared": compared, "hits": hits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
