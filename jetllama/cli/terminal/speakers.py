"""Who answers: a model in this process, or one on a server."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import httpx

from jetllama.api.generation_config import suggested_sampling
from jetllama.api.outputs import Delta, Result
from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Conversation, Message
from jetllama.errors import (
    ConfigError,
    PromptTooLongError,
    RequestError,
    UnavailableError,
    first_line,
)
from jetllama.util.api_key import bearer_headers

if TYPE_CHECKING:
    from jetllama.llm import LLM

Prompt = str | list[Message]  # Text is continued with no chat template.
Options = Mapping[str, Any]  # The fields of `SamplingParams` that the user has set.
_ANSWER_SHARE = 4  # Old turns are dropped to keep up to a quarter of the cache free for an answer.
_CONNECT_SECONDS = 10


class Speaker(Protocol):
    def answer(self, prompt: Prompt, options: Options) -> Generator[Delta, None, None]:
        """Closing the generator cancels the request."""

    def has_room(self, messages: list[Message], options: Options) -> bool:
        """Whether an answer fits after the messages, as far as can be told without asking for it."""


class LocalSpeaker:
    def __init__(self, llm: "LLM", lora: str | None) -> None:
        self._llm = llm
        self._lora = lora

    def _params(self, options: Options) -> SamplingParams:
        """Greedy, unless the user or the checkpoint says otherwise. A beam search does not sample."""
        is_search = options.get("num_beams", 1) > 1
        suggested = {} if is_search else suggested_sampling(self._llm.tokenizer.generation_config)
        return SamplingParams(**{"temperature": 0.0, **suggested, **options})

    def answer(self, prompt: Prompt, options: Options) -> Generator[Delta, None, None]:
        if (params := self._params(options)).num_beams == 1:
            yield from self._llm.stream(prompt, params, lora=self._lora)
            return
        (result,) = self.answer_all([prompt], options)
        yield Delta(0, result.token_ids, result.text, finish_reason=result.finish_reason)

    def answer_all(self, prompts: Sequence[Prompt], options: Options) -> list[Result]:
        """Answers them in one batch. Either all are text, or all are conversations."""
        ask: Any = self._llm.generate if isinstance(prompts[0], str) else self._llm.chat
        return list(ask(prompts, self._params(options), lora=self._lora))

    def has_room(self, messages: list[Message], options: Options) -> bool:
        layout = self._llm.layout
        room = min(options.get("max_tokens") or 0, layout.length // _ANSWER_SHARE)
        tokens = len(self._llm.client.input_processor.encode_chat(Conversation.of(messages)))
        return tokens <= min(layout.context, layout.length - room)


def _refusal(error: Any) -> RequestError:
    fields = error if isinstance(error, dict) else {"message": error}
    kind = PromptTooLongError if fields.get("code") == PromptTooLongError.code else RequestError
    return kind(str(fields.get("message")))


def _check_status(reply: httpx.Response) -> None:
    if reply.is_success:
        return
    try:
        error = json.loads(reply.read())["error"]
    except (ValueError, KeyError, TypeError):
        error = f"the server answered {reply.status_code}"
    raise _refusal(error)


def _deltas(reply: httpx.Response) -> Iterator[Delta]:
    """The usage comes last, as a delta with that many ids, which stand for the tokens."""
    for line in reply.iter_lines():
        if line == "data: [DONE]":
            return
        if not line.startswith("data:"):
            continue
        chunk = json.loads(line.removeprefix("data:"))
        if "error" in chunk:
            raise _refusal(chunk["error"])
        for choice in chunk["choices"]:
            part = choice.get("delta") or {"content": choice.get("text")}
            reasoning = part.get("reasoning_content") or part.get("reasoning") or ""
            yield Delta(
                0, (), part.get("content") or "", (), choice.get("finish_reason"), reasoning
            )
        if usage := chunk.get("usage"):
            yield Delta(0, range(usage["completion_tokens"]), "")
    raise UnavailableError("the connection closed before the answer ended")


class RemoteSpeaker:
    """Talks to any server that has OpenAI's API."""

    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        """Without a `model`, it takes the first that the server lists."""
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        headers = bearer_headers(key)
        try:
            self._http = httpx.Client(
                base_url=f"{self._url}/v1",
                headers=headers,
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            )
            _check_status(reply := self._http.get("/models", timeout=_CONNECT_SECONDS))
            self.model: str = model or reply.json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"cannot list the models at {self._url} ({first_line(error)}); check --server and --api_key"
            ) from error

    def answer(self, prompt: Prompt, options: Options) -> Generator[Delta, None, None]:
        is_text = isinstance(prompt, str)
        route = "/completions" if is_text else "/chat/completions"
        body = {
            "model": self.model,
            "prompt" if is_text else "messages": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            with self._http.stream("POST", route, json=body | dict(options)) as reply:
                _check_status(reply)
                yield from _deltas(reply)
        except httpx.HTTPError as error:
            raise UnavailableError(f"{self._url} is not answering ({first_line(error)})") from error

    def has_room(self, messages: list[Message], options: Options) -> bool:
        return True
