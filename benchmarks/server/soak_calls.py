"""The calls that a soak's clients make. Each gives its outcome, as the server should count it."""

import asyncio
import base64
import io
import json
import random
from dataclasses import dataclass

import grpc
import httpx
from PIL import Image

from jetllama.server.grpc.protocol import DecodeRequest, Stub

EXTRAS = [{}, {"top_p": 0.9}, {"n": 2}, {"logprobs": 2}, {"presence_penalty": 1}, {"priority": 5}]
SIDE = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SIDE}}]
LONG_PROMPT = 3000
PICTURES = 200  # The server's cache of decoded images has all of them once it has warmed up.


def prompt_of(length: int) -> list[int]:
    return random.choices(range(10, 256), k=length)


def picture() -> str:
    file = io.BytesIO()
    pixels = random.Random(random.randrange(PICTURES)).randbytes(60 * 40 * 3)
    Image.frombytes("RGB", (60, 40), pixels).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def outcome_of(reply: httpx.Response) -> str:
    return {200: "ok", 400: "refused"}.get(reply.status_code, f"LOST: {reply.status_code}")


@dataclass
class Caller:
    """One tenant's connections."""

    key: str
    stub: Stub
    http: httpx.AsyncClient

    async def _over_grpc(self, prompt: list[int], tokens: int) -> str:
        request = DecodeRequest(token_content={"token_ids": prompt}, max_tokens=tokens)
        try:
            async for _ in self.stub.decode(
                request, metadata=[("authorization", f"Bearer {self.key}")]
            ):
                pass
        except grpc.aio.AioRpcError as error:
            is_refusal = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            return "refused" if is_refusal else f"LOST: {error.code()}"
        return "ok"

    async def _over_http(self, prompt: list[int], tokens: int, **fields: object) -> str:
        stream = random.random() < 0.5
        body = {"prompt": prompt, "max_tokens": tokens, **fields}
        options = {"stream": stream, "stream_options": {"include_usage": True}}
        reply = await self.http.post("/v1/completions", json=body | options)
        if reply.status_code != 200:
            return outcome_of(reply)
        last = reply.text.split("\n\n")[-3].removeprefix("data: ") if stream else reply.text
        made = json.loads(last).get("usage", {}).get("completion_tokens")
        return "ok" if made == tokens * body.get("n", 1) else "LOST: cut short"

    async def _complete(self, prompt: list[int]) -> str:
        tokens = random.randint(1, 100)
        if random.random() < 0.5:
            return await self._over_grpc(prompt, tokens)
        return await self._over_http(prompt, tokens, ignore_eos=True, **random.choice(EXTRAS))

    async def _chat(self, content: object, **fields: object) -> httpx.Response:
        body = {"messages": [{"role": "user", "content": content}], **fields}
        return await self.http.post("/v1/chat/completions", json=body)

    async def short(self) -> str:
        return await self._complete(prompt_of(random.randint(1, 200)))

    async def long(self) -> str:
        return await self._complete(prompt_of(LONG_PROMPT))

    async def guided(self) -> str:
        """Its grammar is too long to finish."""
        regex = f"[a-z ]{{{random.randint(9000, 99_000)}}}"
        return await self._over_http(prompt_of(20), random.randint(1, 100), regex=regex)

    async def tools(self) -> str:
        reply = await self._chat(
            "Look.", tools=TOOLS, tool_choice="required", parallel_tool_calls=False
        )
        has_no_call = reply.is_success and "tool_calls" not in reply.json()["choices"][0]["message"]
        return "LOST: no call" if has_no_call else outcome_of(reply)

    async def image(self) -> str:
        return outcome_of(
            await self._chat([{"type": "image_url", "image_url": picture()}], max_tokens=20)
        )

    async def leaves(self) -> str:
        """It goes while it waits or while it is answered, and asks for more than can come by then."""
        body = {
            "prompt": prompt_of(100),
            "max_tokens": 3500,
            "n": 4,
            "ignore_eos": True,
            "stream": True,
        }
        async with self.http.stream("POST", "/v1/completions", json=body) as reply:
            await asyncio.sleep(random.uniform(0, 1))
        return "cancelled" if reply.is_success else f"LOST: {reply.status_code}"

    async def bad(self) -> str:
        return await self._complete(random.choice([[], [10**8], [10] * 90_000]))

    async def costly(self) -> str:
        """Each grammar is new to the server. Half are stopped only by their trial."""
        regex = ".?" * random.choice([4000, 30_000]) + str(random.getrandbits(32))
        return await self._over_http(prompt_of(20), 1, regex=regex)


# How often each call is made, and how it must end.
MIX = {
    Caller.short: (500, "ok"),
    Caller.long: (10, "ok"),
    Caller.guided: (30, "ok"),
    Caller.tools: (50, "ok"),
    Caller.image: (150, "ok"),
    Caller.leaves: (160, "cancelled"),
    Caller.bad: (97, "refused"),
    Caller.costly: (3, "refused"),
}
