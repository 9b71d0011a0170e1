"""The time to the first token of a question on a photo, beside `transformers`, rounds interleaved.

python -m benchmarks.peers.images HuggingFaceTB/SmolVLM-256M-Instruct

Both run in float32, and both start from the JPEG file. Each round has a new photo.
"""

import argparse
import base64
import io
import time
from collections import defaultdict
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from jetllama import LLM, SamplingParams
from jetllama.kernels.cpu.limits import thread_count
from jetllama.util.tables import markdown_table

QUESTIONS = {"A new photo": "What is this?", "Another question on it": "Which colors does it have?"}


def photo_url(seed: int) -> str:
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((1600, 1200)).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    processor = AutoProcessor.from_pretrained(options.model)
    reference = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)

    def theirs(messages: list[Any]) -> int:
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return int(reference.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])

    def ours(messages: list[Any]) -> int:
        return llm.chat(messages, SamplingParams(max_tokens=1, temperature=0))[0].token_ids[0]

    seconds: dict[tuple[str, Any], list[float]] = defaultdict(list)
    with LLM(options.model, dtype="float32") as llm:
        llm.warm_up()
        for seed in range(options.rounds):
            image = {"type": "image", "url": photo_url(seed)}
            for case, question in QUESTIONS.items():
                content = [image, {"type": "text", "text": question}]
                tokens = set()
                for engine in (ours, theirs):
                    start = time.perf_counter()
                    tokens.add(engine([{"role": "user", "content": content}]))
                    seconds[case, engine].append(time.perf_counter() - start)
                if len(tokens) > 1:
                    raise SystemExit(f"the two engines choose different tokens: {tokens}")
    rows = [["Seconds to the first token", "jetllama", "transformers", "Our ratio"]]
    for case in QUESTIONS:
        mine, other = seconds[case, ours], seconds[case, theirs]
        rows.append(
            [case, *(f"{median(each):.2f}" for each in (mine, other, np.divide(other, mine)))]
        )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
