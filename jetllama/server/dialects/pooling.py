"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and Jina do."""

import base64
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from jetllama.api.outputs import Completion, Delta
from jetllama.api.params import SamplingParams
from jetllama.errors import JetllamaError, Param, RequestError
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.runtime.pooling_inputs import PoolingInput
from jetllama.server.dialects.bodies import FailFastList, RequestBody
from jetllama.server.dialects.dialect import HttpDialect, Json, ServedModel
from jetllama.server.dialects.openai.envelope import OpenAIDialect

MAX_INPUTS = 2048


class PoolingBody(RequestBody):
    unsupported = dict.fromkeys(["truncate_prompt_tokens", "rank_fields"], ())

    model: str | None = None
    truncate: bool = False


class EmbeddingsBody(PoolingBody):
    input: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


class Document(RequestBody):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[list[str | Document], Field(fail_fast=True)]
    top_n: PositiveInt | None = None
    return_documents: bool = True
    max_tokens_per_doc: PositiveInt | None = None


def _check_count(field: str, texts: Sequence[object]) -> None:
    if not 0 < len(texts) <= MAX_INPUTS:
        raise RequestError(Param(field), f"has {len(texts)} entries; send 1 to {MAX_INPUTS}")


class _PoolingDialect(HttpDialect):
    """Its reply is never streamed, so its frames are empty."""

    streams = False

    def __init__(self, body: PoolingBody, served: ServedModel) -> None:
        self.model = body.model
        self._name = served.name_in_reply(body.model)

    def frames(self, deltas: Sequence[Delta], answers: Answers) -> str:
        return ""

    def last_frames(self, answers: Answers) -> str:
        return ""

    def error_frames(self, error: JetllamaError) -> str:
        return ""

    @staticmethod
    def error_body(error: JetllamaError) -> Json:
        return OpenAIDialect.error_body(error)


class Embeddings(_PoolingDialect):
    request_type = EmbeddingsBody

    def __init__(self, data: bytes, served: ServedModel) -> None:
        self._body = EmbeddingsBody.parse(data)
        super().__init__(self._body, served)

    def query(self) -> Query:
        body = self._body
        is_single = isinstance(body.input, str) or (body.input and isinstance(body.input[0], int))
        texts: Any = [body.input] if is_single else body.input
        _check_count("input", texts)
        inputs = [
            PoolingInput(
                text,
                truncate=body.truncate,
                prompt_name=body.prompt_name,
                dimensions=body.dimensions,
            )
            for text in texts
        ]
        return Query(inputs, SamplingParams())

    def whole(self, completions: Sequence[Completion], answers: Answers) -> Json:
        data = []
        for index, vector in enumerate(answers.embeddings(self._body.dimensions)):
            encoded: Any
            if self._body.encoding_format == "base64":
                encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode()
            else:
                encoded = vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": encoded})
        tokens = answers.usage().prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._name, "usage": usage}


class Rerank(_PoolingDialect):
    request_type = RerankBody

    def __init__(self, data: bytes, served: ServedModel) -> None:
        self._body = RerankBody.parse(data)
        super().__init__(self._body, served)
        self._tokenizer = served.tokenizer
        self._texts = [
            each if isinstance(each, str) else each.text for each in self._body.documents
        ]

    def query(self) -> Query:
        """Cohere's clients have no `truncate`, so their one way to ask for a cut allows any."""
        body = self._body
        truncate = body.truncate or body.max_tokens_per_doc is not None
        _check_count("documents", self._texts)
        inputs = [PoolingInput(body.query, self._cut(text), truncate) for text in self._texts]
        return Query(inputs, SamplingParams())

    def _cut(self, document: str) -> str:
        most = self._body.max_tokens_per_doc
        if most is None or len(ids := self._tokenizer.encode_with_specials(document)) <= most:
            return document
        return self._tokenizer.decode(ids[:most], specials=True)

    def whole(self, completions: Sequence[Completion], answers: Answers) -> Json:
        results = []
        for index, score in sorted(enumerate(answers.scores()), key=lambda pair: -pair[1]):
            shown = (
                {"document": {"text": self._texts[index]}} if self._body.return_documents else {}
            )
            results.append({"index": index, "relevance_score": score, **shown})
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": self._name,
            "results": results[: self._body.top_n],
            "usage": {"total_tokens": answers.usage().prompt_tokens},
        }
