"""OpenAI's `/v1/responses`."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import count

from jetllama.chat.answers import Answers
from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.events import Event
from jetllama.errors import JetllamaError, RequestError
from jetllama.scheduler.params import SamplingParams
from jetllama.server.dialects.blocks import Block, BlockDialect, named_frames
from jetllama.server.dialects.dialect import Json, Query, Served
from jetllama.server.dialects.openai_shared import OpenAIDialect
from jetllama.server.dialects.response_store import History
from jetllama.server.dialects.responses_input import ResponsesBody, as_chat_tool, as_messages

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What a block's text is called in the names of events.
_STREAMED_AS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class UnknownResponseError(RequestError):
    code = "previous_response_not_found"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class Responses(BlockDialect):
    request_type = ResponsesBody

    def __init__(self, data: bytes, served: Served) -> None:
        super().__init__()
        self.body = ResponsesBody.parse(data)
        self._served = served
        self._key = secrets.token_hex(24)
        self._created_at = int(time.time())
        self._numbers = count()
        earlier = self._earlier()
        items = self.body.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}] if items else []
        self._history: tuple[Message, ...] = (*earlier.messages, *as_messages(items))
        self._history_size = earlier.size + len(data)

    def _earlier(self) -> History:
        wanted = self.body.previous_response_id
        if wanted is None:
            return History()
        if stored := self._served.responses and self._served.responses.get(wanted):
            return stored
        raise UnknownResponseError(
            "`previous_response_id` is not one that this server still has; send the whole `input`"
        )

    def field_names(self) -> Mapping[str, str]:
        names = {"max_tokens": "max_output_tokens", "json_schema": "text.format"}
        return names | {"messages": "input", "prompt": "input"}

    def query(self) -> Query:
        body = self.body
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        conversation = Conversation.of(
            [*system, *self._history],
            tools=list(map(as_chat_tool, body.tools)),
            tool_choice=as_chat_tool(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            chat_template_kwargs=body.chat_template_kwargs,
            reasoning_effort=body.reasoning.effort,
        )
        params = SamplingParams(
            **body.sampling_over(self._served.defaults),
            max_tokens=body.max_output_tokens,
            json_schema=body.text.format.as_schema(),
        )
        return Query(prompts=[conversation], params=params, model=body.model, stream=body.stream)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key[:24]}{block.index}"

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, *, done: bool = True) -> Json:
        ending = "completed" if block.is_whole else "incomplete"
        item: Json = {"id": self._item_id(block), "status": ending if done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        item["content"] = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str, **fields: object) -> Json:
        body = self.body
        echoed = {"instructions", "previous_response_id", "metadata", "tools", "tool_choice"}
        echoed |= {"parallel_tool_calls", "max_output_tokens", "temperature", "top_p"}
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._served.name_in_reply(self.body.model),
            "status": status,
            "output": list(map(self._item, self.blocks)),
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **body.model_dump(include=echoed),
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            **fields,
        }

    def begun(self, answers: Answers) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, done=False)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(
                self._event("content_part.added", **self._place(block), part=_part(block))
            )
        return events

    def _text_event(self, block: Block, moment: str, **fields: object) -> Json:
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(
            f"{_STREAMED_AS[block.kind]}.{moment}", **self._place(block), **fields, **scores
        )

    def added(self, block: Block, text: str) -> list[Json]:
        return [self._text_event(block, "delta", delta=text)]

    def closed(self, block: Block) -> list[Json]:
        if block.kind == "call":
            events = [self._text_event(block, "done", name=block.name, arguments=block.text)]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._place(block), part=_part(block)),
            ]
        item = self._item(block)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _finished(self, answers: Answers) -> Json:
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
        if self.body.store and self._served.responses:
            kept = [
                self._item(each) for each in self.blocks if each.is_whole or each.kind != "call"
            ]
            size = self._history_size + len(json.dumps(kept))
            stored = History((*self._history, *as_messages(kept)), size)
            self._served.responses.put(f"resp_{self._key}", stored)
        if self.finish and self.finish.reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)

    def whole(self, events: Sequence[Event], answers: Answers) -> Json:
        self.payloads(events, answers)
        return self._finished(answers)

    def last_frames(self, answers: Answers) -> str:
        response = self._finished(answers)
        return named_frames([self._event(response["status"], response=response)])

    def error_frames(self, error: JetllamaError) -> str:
        response = self._response("failed", error={"code": "server_error", "message": str(error)})
        return named_frames([self._event("failed", response=response)])

    @staticmethod
    def error_body(error: JetllamaError) -> Json:
        return OpenAIDialect.error_body(error)
