"""The HTTP response that generates: one JSON body, or server-sent events."""

import asyncio
import json
from functools import partial

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from jetllama.errors import JetllamaError
from jetllama.scheduler.request import Delta, Request
from jetllama.server.openai_errors import error_body
from jetllama.server.openai_replies import Json, Reply
from jetllama.server.openai_requests import GenerationBody
from jetllama.server.service import Service, Stream


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class GenerationResponse(Response):
    """Runs the requests for as long as the client stays, whether it streams or not."""

    def __init__(self, service: Service, body: GenerationBody, reply: Reply) -> None:
        super().__init__()
        self._service, self._body, self._reply = service, body, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.stream(self._reply.requests) as stream:
            respond = self._send_events if self._body.stream else self._send_whole
            tasks = [asyncio.create_task(respond(stream, send)), asyncio.create_task(departure())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if tasks[0].done():
                    tasks[0].result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _start(self, send: Send, media_type: bytes) -> None:
        headers = [(b"content-type", media_type), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_whole(self, stream: Stream, send: Send) -> None:
        size = 0
        async for deltas in stream:
            for request, delta in deltas:
                self._reply.add(request, delta)
                size += 100 * len(delta.logprobs)
        size += sum(100 * len(request.prompt_logprobs) for request in self._reply.requests)
        data = await self._service.prepare(size, lambda: json.dumps(self._reply.whole()).encode())
        await self._start(send, b"application/json")
        await send({"type": "http.response.body", "body": data})

    def _events(self, deltas: list[tuple[Request, Delta]], counted: bool) -> str:
        return "".join(_event(self._reply.chunk(*pair, counted)) for pair in deltas)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        await self._start(send, b"text/event-stream; charset=utf-8")
        counted = self._body.stream_options.include_usage
        try:
            async for deltas in stream:
                scored = sum(len(d.logprobs) + len(r.prompt_logprobs) for r, d in deltas)
                size = len(deltas) + 20 * scored
                data = await self._service.prepare(size, partial(self._events, deltas, counted))
                await send({"type": "http.response.body", "body": data.encode(), "more_body": True})
            last = _event(self._reply.usage_chunk()) if counted else ""
        except JetllamaError as error:
            last = _event(error_body(error)[1])
        await send({"type": "http.response.body", "body": f"{last}data: [DONE]\n\n".encode()})
