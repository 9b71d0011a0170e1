"""A Llama serving engine in JAX. JAX is imported only when one of these names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jetllama.errors import ConfigError, JetllamaError, RequestError
from jetllama.util import installed as installed  # It notes the files' state as imports begin.

if TYPE_CHECKING:
    from jetllama.api.config import EngineConfig
    from jetllama.api.outputs import Completion, Delta, Logprob, Result
    from jetllama.api.params import SamplingParams
    from jetllama.async_llm import AsyncLLM
    from jetllama.llm import LLM

_LAZY = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "Result": "api.outputs",
    "EngineConfig": "api.config",
    "SamplingParams": "api.params",
    "Completion": "api.outputs",
    "Delta": "api.outputs",
    "Logprob": "api.outputs",
}
__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "ConfigError",
    "Delta",
    "EngineConfig",
    "JetllamaError",
    "Logprob",
    "RequestError",
    "Result",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jetllama' has no attribute {name!r}")
    return getattr(import_module(f"jetllama.{_LAZY[name]}"), name)
