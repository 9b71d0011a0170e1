"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and Jina do."""

import base64
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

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
    unsupported: ClassVar[Any] = {
        "truncate_prompt_tokens": (),
        "max_tokens_per_doc": (),
        "rank_fields": (),
    }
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


class _PoolingDialect(HttpDialect):
    """Its reply is never streamed, so its frames are empty."""

    streams = False

    def __init__(self, body: PoolingBody, served: ServedModel) -> None:
        self.model = body.model
        self._name = served.name_in_reply(body.model)

    @staticmethod
    def _query(field: str, inputs: list[PoolingInput]) -> Query:
        if not 0 < len(inputs) <= MAX_INPUTS:
            raise RequestError(Param(field), f"has {len(inputs)} entries; send 1 to {MAX_INPUTS}")
        return Query(inputs, SamplingParams())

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
        inputs = [
            PoolingInput(
                text,
                truncate=body.truncate,
                prompt_name=body.prompt_name,
                dimensions=body.dimensions,
            )
            for text in texts
        ]
        return self._query("input", inputs)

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
        self._texts = [
            each if isinstance(each, str) else each.text for each in self._body.documents
        ]

    def query(self) -> Query:
        body = self._body
        return self._query(
            "documents", [PoolingInput(body.query, text, body.truncate) for text in self._texts]
        )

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
