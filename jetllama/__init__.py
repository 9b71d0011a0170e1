"""A Llama serving engine in JAX. JAX is imported only when one of these names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jetllama import installed as installed  # First, so that it sees the files as they now are.
from jetllama.errors import ConfigError, JetllamaError, RequestError

if TYPE_CHECKING:
    from jetllama.async_llm import AsyncLLM
    from jetllama.engine.config import EngineConfig
    from jetllama.llm import LLM, Result
    from jetllama.scheduler.params import SamplingParams
    from jetllama.scheduler.request import Completion, Delta, Logprob

_LAZY = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "Result": "llm",
    "EngineConfig": "engine.config",
    "SamplingParams": "scheduler.params",
    "Completion": "scheduler.request",
    "Delta": "scheduler.request",
    "Logprob": "scheduler.request",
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
