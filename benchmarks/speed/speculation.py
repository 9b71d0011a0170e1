"""One stream with and without prompt lookup, on work that repeats its prompt and on open chat."""

import time
from statistics import median

from jetllama import LLM, SamplingParams
from jetllama.util.tables import markdown_table

PASSAGE = (
    "The harbour town woke slowly in winter. Fishing boats left before dawn, their lamps swinging over "
    "the black water, and the baker on Quay Street lit her ovens as the last of them cleared the wall. "
    "By eight the school bell rang, the ferry from the islands tied up, and the post was sorted by hand "
    "in a room behind the chemist. Nobody hurried, because nothing in the town was more than ten "
    "minutes from anything else, and the tide would not be hurried either."
)
MISSPELT = PASSAGE.replace("winter", "wintr").replace("school", "skool")
CODE = """def summarize(orders):
    total = 0
    by_customer = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        total += amount
        by_customer[order["customer"]] = by_customer.get(order["customer"], 0) + amount
    return {"total": total, "customers": by_customer}"""
TASKS = {
    "quoting": [f"Repeat this passage word for word:\n\n{PASSAGE}"],
    "editing": [
        f"Correct the spelling in this passage, and change nothing else:\n\n{MISSPELT}",
        f"Add type hints to this function:\n\n{CODE}",
    ],
    "open chat": [
        "Tell me a story about a fox.",
        "Why is the sky blue?",
        "What should I see in Lisbon?",
    ],
}


def rate(llm: LLM, questions: list[str]) -> float:
    """Tokens a second over the whole request. Prompts are cached after the first round."""
    params, start = SamplingParams(max_tokens=160, temperature=0), time.perf_counter()
    tokens = sum(
        len(llm.chat([{"role": "user", "content": q}], params)[0].token_ids) for q in questions
    )
    return tokens / (time.perf_counter() - start)


def main() -> None:
    engines = [
        LLM(quantize_weights=True, quantize_kv_cache=True, batch_size=1, speculative_tokens=k)
        for k in (0, 5)
    ]
    rows = [["Tokens/s", "Plain", "--speculative_tokens=5", "Ratio"]]
    for task, questions in TASKS.items():
        rounds = [[rate(llm, questions) for llm in engines] for _ in range(6)][1:]
        plain, drafting = map(median, zip(*rounds))
        rows.append([task, f"{plain:.0f}", f"{drafting:.0f}", f"{drafting / plain:.2f}x"])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
