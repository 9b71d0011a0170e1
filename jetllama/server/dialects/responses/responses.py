"""OpenAI's `/v1/responses`."""

import secrets
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import ClassVar

from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.errors import JetllamaError, NotFoundError, Param, RequestError, UnsupportedError
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.blocks import Block, BlockDialect, named_frames
from jetllama.server.dialects.dialect import Json, ServedModel
from jetllama.server.dialects.openai.envelope import OpenAIDialect
from jetllama.server.dialects.responses.bodies import ResponsesBody, as_messages, effort_of
from jetllama.server.dialects.responses.tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    all_tools,
    chat_tool_choice,
    deferred_names,
    echoed_tool,
)

_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    TOOL_SEARCH: "tsc",
}
# What a block's text is called in the names of events, for those that are streamed as they come.
_STREAMED_AS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
}
_ECHOED = {
    *("instructions", "previous_response_id", "metadata", "tool_choice", "parallel_tool_calls"),
    *("max_output_tokens", "max_tool_calls", "truncation", "top_logprobs", "store", "background"),
    *("safety_identifier", "prompt_cache_key"),
}
_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class UnknownResponseError(RequestError):
    code = "previous_response_not_found"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class Responses(BlockDialect):
    request_type = ResponsesBody
    SPELLING: ClassVar = {
        "max_tokens": "max_output_tokens",
        "json_schema": "text.format",
        "messages": "input",
        "prompt": "input",
    }

    def __init__(self, data: bytes, served: ServedModel) -> None:
        super().__init__()
        self.body = ResponsesBody.parse(data)
        self.model = self.body.model
        self._served = served
        self._id = f"resp_{secrets.token_hex(24)}"
        self._item_key = secrets.token_hex(12)
        self._created_at = int(time.time())
        self._numbers = count()
        self._has_announced = False
        if "message.output_text.logprobs" in self.body.include:
            raise UnsupportedError(
                Param("include"), "asks for logprobs; use /v1/chat/completions for those"
            )
        self._inputs = [*self._earlier_items(), *self._new_items()]
        self._tools = all_tools(self.body.tools, self._inputs)
        self._by_function = {tool.function["name"]: tool for tool in self._tools}

    def _earlier_items(self) -> list[Json]:
        """A call that was cut short has had no result, so it is left out."""
        if self.body.previous_response_id is None:
            return []
        try:
            items = self._served.responses.conversation(self.body.previous_response_id)
        except NotFoundError:
            raise UnknownResponseError(
                Param("previous_response_id"),
                "is not one that this server still has; send the whole `input`",
            ) from None
        return [
            each for each in items if not ("call_id" in each and each.get("status") == "incomplete")
        ]

    def _new_items(self) -> Iterator[Json]:
        items = self.body.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}] if items else []
        for item in items:
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            try:
                yield self._served.responses.item(str(item.get("id"))) if is_reference else item
            except NotFoundError:
                raise NotFoundError(
                    Param("input"),
                    f"refers to the item {item.get('id')!r:.80}, which this server does not "
                    "have; send the item itself",
                ) from None

    def spelling(self) -> Mapping[str, str]:
        return {**super().spelling(), **self.SPELLING}

    def conversation(self) -> Conversation:
        body = self.body
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        conversation = Conversation.of(
            [*system, *as_messages(self._inputs)],
            tools=[tool.chat_tool for tool in self._tools],
            tool_choice=chat_tool_choice(body.tool_choice, self._tools),
            parallel_tool_calls=body.parallel_tool_calls,
            chat_template_kwargs=body.chat_template_kwargs,
            reasoning_effort=effort_of(body, self._inputs),
        )
        deferred = deferred_names(self._tools)
        return conversation.deferring(deferred).with_answer_schema(body.text.format.as_schema())

    @cached_property
    def _params(self) -> SamplingParams:
        return SamplingParams(
            **self.body.sampling_over(self._served.defaults),
            max_tokens=self.body.max_output_tokens,
            json_schema=self.body.text.format.as_schema(),
        )

    def query(self) -> Query:
        return Query([self.conversation()], self._params, stream=self.body.stream)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _kind(self, block: Block) -> str:
        """A call has the kind of its tool."""
        return self._by_function[block.name].kind if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._item_key}{block.index}"

    def _location(self, block: Block) -> Json:
        location: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return location if block.kind == "call" else location | {"content_index": 0}

    def _call(self, block: Block) -> Json:
        tool = self._by_function[block.name]
        if tool.kind == TOOL_SEARCH:
            return {"type": "tool_search_call", "execution": "client", "arguments": block.arguments}
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return {
                "type": "custom_tool_call",
                "input": block.arguments.get(CUSTOM_INPUT, ""),
                **named,
            }
        return {"type": "function_call", "arguments": block.text, **named}

    def _item(self, block: Block, *, done: bool = True) -> Json:
        ending = "completed" if block.is_whole else "incomplete"
        item: Json = {"id": self._item_id(block), "status": ending if done else "in_progress"}
        if block.kind == "call":
            return item | {"call_id": block.call_id, **self._call(block)}
        item["content"] = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    @cached_property
    def _echoed_fields(self) -> Json:
        """Dumping them as JSON turns a NaN, which a request may have and a reply may not, into null."""
        fields: Json = self.body.model_dump(mode="json", include={*_ECHOED, "tools"})
        return fields | {"tools": list(map(echoed_tool, fields["tools"]))}

    def _response(self, status: str, **fields: object) -> Json:
        body = self.body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._served.name_in_reply(self.body.model),
            "status": status,
            "output": [] if status == "in_progress" else list(map(self._item, self.blocks)),
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            **self._echoed_fields,
            **{name: getattr(self._params, name) for name in _ECHOED_SAMPLING},
            "text": {"format": body.text.format.echoed()},
            "reasoning": body.reasoning.model_dump(include={"effort", "summary"}),
            "service_tier": "default",
            **fields,
        }

    def _announcement(self) -> list[Json]:
        """The first two events, unless they have been sent."""
        kinds = () if self._has_announced else ("created", "in_progress")
        self._has_announced = True
        return [self._event(kind, response=self._response("in_progress")) for kind in kinds]

    def begun(self, answers: Answers) -> list[Json]:
        return self._announcement()

    def keep_alive_frames(self) -> str:
        """Codex does not count a comment as a sign of life."""
        events = self._announcement()
        return named_frames(
            events or [self._event("in_progress", response=self._response("in_progress"))]
        )

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, done=False)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(
                self._event("content_part.added", **self._location(block), part=_part(block))
            )
        return events

    def _text_event(self, block: Block, moment: str, **fields: object) -> Json:
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(
            f"{_STREAMED_AS[self._kind(block)]}.{moment}",
            **self._location(block),
            **fields,
            **scores,
        )

    def added(self, block: Block, text: str) -> list[Json]:
        is_streamed = self._kind(block) in _STREAMED_AS
        return [self._text_event(block, "delta", delta=text)] if is_streamed else []

    def closed(self, block: Block) -> list[Json]:
        item = self._item(block)
        events = []
        if item["type"] == "function_call":
            events = [self._text_event(block, "done", name=item["name"], arguments=block.text)]
        elif item["type"] == "custom_tool_call":
            events = [
                self._event(
                    "custom_tool_call_input.delta", **self._location(block), delta=item["input"]
                ),
                self._event(
                    "custom_tool_call_input.done", **self._location(block), input=item["input"]
                ),
            ]
        elif block.kind != "call":
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._location(block), part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def finished(self, answers: Answers) -> Json:
        """The response, which is stored before the client can have seen it end."""
        counts = answers.usage()
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counts.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.answer_tokens,
        }
        if self.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response = self._response("incomplete", usage=usage, incomplete_details=details)
        else:
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        if self.body.store:
            self._served.responses.put(response, self._inputs)
        return response

    def last_frames(self, answers: Answers) -> str:
        response = self.finished(answers)
        return named_frames([self._event(response["status"], response=response)])

    def error_frames(self, error: JetllamaError) -> str:
        response = self._response("failed", error={"code": "server_error", "message": str(error)})
        return named_frames([*self._announcement(), self._event("failed", response=response)])

    @staticmethod
    def error_body(error: JetllamaError) -> Json:
        return OpenAIDialect.error_body(error)
