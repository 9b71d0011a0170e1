"""A server's flags taken together, and the sampling defaults that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jetllama.api.config import EngineConfig
from jetllama.api.generation_config import suggested_sampling
from jetllama.api.params import SamplingParams
from jetllama.server.config import ServerConfig
from jetllama.server.tenants import Tenants
from jetllama.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Settings:
    """All of `jetllama serve`'s flags."""

    engine: EngineConfig
    server: ServerConfig
    tenants: Tenants
    sampling: Mapping[str, Any]  # The sampling flags that were given.

    @property
    def model_name(self) -> str:
        return self.server.model_name(self.engine)

    def http_defaults(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The values of the sampling options that a request leaves out."""
        if self.server.generation_config is False:
            return dict(self.sampling)
        return {**suggested_sampling(tokenizer.generation_config), **self.sampling}

    def grpc_params(self, tokenizer: Tokenizer) -> SamplingParams:
        """gRPC requests carry no sampling options, and JetStream's clients expect greedy answers."""
        chosen = self.http_defaults(tokenizer) if self.server.generation_config else self.sampling
        return SamplingParams(**{"temperature": 0.0, **chosen})
