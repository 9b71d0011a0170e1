"""Runs a chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jetllama.chat.conversation import Message
from jetllama.errors import RequestError, first_line
from jetllama.tokenization.jinja import compile_template
from jetllama.tokenization.tokenizer import Tokenizer


class TemplateError(RequestError):
    """A template refused a conversation, or failed on it."""


class _IdentityDict(dict[str, Any]):
    """A message equal only to itself. Mistral's templates find the last question with `==`."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: tuple[tuple[str, str], ...]  # Special tokens' names, by roles such as `bos_token`.

    @classmethod
    def of(cls, source: str, tokenizer: Tokenizer) -> Self:
        ends = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        return cls(source, tuple({**tokenizer.other_tokens, **ends}.items()))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        values: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders the prompt. `values` are extra template variables, such as `enable_thinking`."""
        ours = {
            "messages": list(map(_IdentityDict, messages)),
            "tools": None if tools is None else list(tools),
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return compile_template(self.source).render(
                {"documents": None, **values, **dict(self.tokens), **ours}
            )
        except Exception as error:  # A template can raise anything.
            raise TemplateError(f"the chat template failed: {first_line(error)}") from error
