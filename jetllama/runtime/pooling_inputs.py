"""The texts that a model embeds or scores, and their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from jetllama.errors import Param, PromptTooLongError, RequestError
from jetllama.pooling import Pooling
from jetllama.tokenization.tokenizer import Tokenizer

MAX_TEXT_CHARACTERS = 1 << 20
_WHAT_IT_DOES = {
    None: "generates text: use /v1/chat/completions, /v1/completions, `LLM.chat` or `LLM.generate`",
    "embed": "gives embeddings: use /v1/embeddings or `LLM.embed`",
    "score": "reranks documents: use /v1/rerank or `LLM.score`",
}


class PoolingInput(NamedTuple):
    """A text to embed, or its token ids, or a query with a `document` to score."""

    text: str | Sequence[int]
    document: str | None = None
    truncate: bool = False  # Whether to cut what is too long, and not refuse it.
    prompt_name: str | None = None  # One of the checkpoint's prompts, to put before the text.
    dimensions: int | None = None  # How much of an embedding the caller will keep.

    @property
    def task(self) -> str:
        return "embed" if self.document is None else "score"


def check_task(pooling: Pooling | None, prompt: object) -> None:
    """Refuses a prompt of a kind that the model does not take, and says what it does."""
    task = pooling.task if pooling else None
    if task != (prompt.task if isinstance(prompt, PoolingInput) else None):
        raise RequestError(f"this model only {_WHAT_IT_DOES[task]}")


def _prompt(pooling: Pooling, name: str | None) -> str:
    prompts, name = dict(pooling.prompts), name or pooling.default_prompt_name
    if name is not None and name not in prompts:
        known = f"use one of {', '.join(prompts)}" if prompts else "this model has none"
        raise RequestError(Param("prompt_name"), f"is {name!r:.60}; {known}")
    return prompts[name] if name else ""


def _prepared(text: str, pooling: Pooling) -> str:
    """The text as the tokenizer is to see it, if it may be tokenized."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise RequestError(f"a text is over the limit of {MAX_TEXT_CHARACTERS} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError("a text is not valid Unicode: it has a lone surrogate") from error
    return text.lower() if pooling.lowers_case else text


def _own_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Another tokenizer's ids would give a meaningless vector, so ours must be known by their frame."""
    frame, _ = tokenizer.encode_input("", None)
    if not any(
        list(ids[:cut]) + list(ids[len(ids) - len(frame) + cut :]) == frame
        for cut in range(len(frame) + 1)
    ):
        raise RequestError(
            f"these token ids are not framed by this model's {frame}, so they are another "
            "tokenizer's; send text, as LangChain does with check_embedding_ctx_length=False"
        )
    return list(ids)


def encode(
    given: PoolingInput, pooling: Pooling, tokenizer: Tokenizer, limit: int
) -> tuple[list[int], range]:
    """The token ids, and the positions that are marked as the second text's."""
    second = range(0)
    if isinstance(given.text, str):
        text = _prepared(_prompt(pooling, given.prompt_name) + given.text, pooling)
        document = None if given.document is None else _prepared(given.document, pooling)
        ids, types = tokenizer.encode_input(text, document, limit if given.truncate else None)
        if pooling.marks_second_text and 1 in types:
            second = range(types.index(1), len(ids))
    else:
        ids = _own_ids(tokenizer, given.text)
    if not ids:
        raise RequestError("the text is empty")
    if len(ids) > limit:
        remedy = "split it, or send it as text with `truncate` set to true"
        raise PromptTooLongError.of(
            f"{len(ids)} tokens", tokens=len(ids), limit=limit, remedy=remedy
        )
    return ids, second
