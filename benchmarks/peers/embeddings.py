"""Embedding beside sentence-transformers, ONNX Runtime and llama.cpp, in float32, rounds interleaved.

pip install sentence-transformers onnx onnxruntime llama-cpp-python
python -m benchmarks.peers.embeddings MODEL_FOLDER MODEL.gguf

The model is a BERT that averages and normalizes, such as all-MiniLM-L6-v2. The GGUF file comes from
llama.cpp's `convert_hf_to_gguf.py --outtype=f32`.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np
import onnxruntime
import torch
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

from jetllama import LLM
from jetllama.kernels.cpu.limits import thread_count
from jetllama.util.tables import markdown_table

Embed = Callable[[list[str]], np.ndarray]
BATCH_SIZES = (8, 32)  # Less padding, and the usual default. Both peers sort texts by length.
WORDS = Path(__file__).parents[2].joinpath("LICENSE").read_text().split()


def mixed_texts(count: int) -> list[str]:
    """Of 4 to 160 words, with short ones the commonest."""
    lengths = (round(4 * 40 ** random.random()) for _ in range(count))
    return [" ".join(random.choices(WORDS, k=length)) for length in lengths]


class HiddenStates(torch.nn.Module):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, mask).last_hidden_state


def onnx_session(folder: str) -> onnxruntime.InferenceSession:
    """With the fusions of ONNX Runtime's own optimizer for BERT."""
    model = HiddenStates(folder).eval()
    config = model.model.config
    sample, names = torch.tensor([[1, 1, 0]] * 2), ["ids", "mask"]
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        axes = {name: {0: "texts", 1: "tokens"} for name in names}
        torch.onnx.export(
            model,
            (sample, sample),
            file.name,
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
        )
        optimized = optimize_model(
            file.name, "bert", config.num_attention_heads, config.hidden_size
        )
    fusions = optimized.get_fused_operator_statistics()
    print("ONNX Runtime fused", {name: count for name, count in fusions.items() if count})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    return onnxruntime.InferenceSession(optimized.model.SerializeToString(), options)


def with_onnx(session: onnxruntime.InferenceSession, folder: str, batch_size: int) -> Embed:
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def embed(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = [texts[index] for index in order[start : start + batch_size]]
            inputs = tokenizer(batch, padding=True, return_tensors="np")
            mask = inputs["attention_mask"]
            (states,) = session.run(None, {"ids": inputs["input_ids"], "mask": mask})
            sums.append(np.einsum("stw,st->sw", states, mask.astype(np.float32)))
        vectors = np.concatenate(sums)[order.argsort()]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def with_llama_cpp(path: str) -> Embed:
    threads = thread_count()
    model = llama_cpp.Llama(
        path, embedding=True, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    return lambda texts: np.array(model.embed(texts, normalize=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("gguf")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    random.seed(0)
    torch.set_num_threads(thread_count())
    session, reference = onnx_session(options.folder), SentenceTransformer(options.folder)
    with LLM(options.folder, dtype="float32") as llm:
        llm.warm_up()
        engines: dict[str, Embed] = {"jetllama": partial(llm.embed, progress=False)}
        for size in BATCH_SIZES:
            engines[f"sentence-transformers, {size}"] = partial(reference.encode, batch_size=size)
            engines[f"ONNX Runtime, {size}"] = with_onnx(session, options.folder, size)
        engines["llama.cpp"] = with_llama_cpp(options.gguf)
        texts = mixed_texts(32)
        expected = reference.encode(texts)
        for name, embed in engines.items():
            if (cosine := (embed(texts) * expected).sum(axis=1).min()) < 0.999:
                raise SystemExit(f"{name} gives other vectors: a cosine of {cosine}")
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(options.rounds):
            texts = mixed_texts(256)
            for name, embed in engines.items():
                time.sleep(0.3)  # For the last engine's threads to stop spinning.
                start = time.perf_counter()
                embed(texts)
                rates[name].append(len(texts) / (time.perf_counter() - start))
    rows = [
        [name, f"{median(each):.0f}", f"{median(np.divide(rates['jetllama'], each)):.2f}"]
        for name, each in rates.items()
    ]
    print(markdown_table([["Engine, batch size", "Texts a second", "Our ratio"], *rows]))


if __name__ == "__main__":
    main()
