"""The APIs that are served over HTTP, by the path that each is posted to."""

from jetllama.server.dialects.anthropic.messages import AnthropicMessages
from jetllama.server.dialects.dialect import HttpDialect
from jetllama.server.dialects.openai.chat import OpenAIChat
from jetllama.server.dialects.openai.completions import OpenAICompletions
from jetllama.server.dialects.pooling import Embeddings, Rerank
from jetllama.server.dialects.responses.responses import Responses

HTTP_DIALECTS: dict[str, type[HttpDialect]] = {
    "/v1/completions": OpenAICompletions,
    "/v1/chat/completions": OpenAIChat,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
}
