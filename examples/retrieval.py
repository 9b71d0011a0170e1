"""Answers a question from a folder of Markdown files: index, retrieve, rerank, answer.

python examples/retrieval.py docs "Which port does gRPC listen on?"
"""

import sys
from pathlib import Path

from jetllama import LLM, SamplingParams

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def read_paragraphs(folder: Path) -> list[str]:
    pages = (path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.md")))
    return [paragraph for page in pages for paragraph in page.split("\n\n") if paragraph.strip()]


def retrieve(question: str, paragraphs: list[str], count: int) -> list[str]:
    with LLM(EMBEDDER) as embedder:
        index = embedder.embed(paragraphs, truncate=True)
        cosines = index @ embedder.embed(question)[0]  # This model's vectors have unit length.
    return [paragraphs[row] for row in (-cosines).argsort()[:count]]


def rerank(question: str, paragraphs: list[str], count: int) -> list[str]:
    with LLM(RERANKER) as reranker:
        scores = reranker.score(question, paragraphs, truncate=True)
    return [paragraph for _, paragraph in sorted(zip(scores, paragraphs), reverse=True)[:count]]


def answer(question: str, paragraphs: list[str]) -> str:
    prompt = "\n\n".join([*paragraphs, f"Answer briefly from the text above. {question}"])
    with LLM(WRITER) as writer:
        params = SamplingParams(max_tokens=80, temperature=0)
        return writer.chat([{"role": "user", "content": prompt}], params)[0].text


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    folder, question = sys.argv[1:]
    candidates = retrieve(question, read_paragraphs(Path(folder)), count=20)
    print(answer(question, rerank(question, candidates, count=3)))
