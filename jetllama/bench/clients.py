"""Sends one request, over either protocol, and notes when its tokens arrive."""

import json
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import httpx

from jetllama.bench.config import BenchConfig
from jetllama.bench.datasets import SampleRequest
from jetllama.errors import ConfigError, first_line
from jetllama.server.grpc import protocol
from jetllama.util.api_key import bearer_headers
from jetllama.util.files import checked, local_path

_GRPC_PORT = 9000
_HTTP_PORT = 8000
_CONNECT_SECONDS = 30
_MAX_ERROR_CHARS = 200  # Characters of a server's error that a report keeps.


@dataclass
class Reply:
    """What came back for one request, and when. Token counts are the server's own."""

    input_tokens: int
    sent_at: float
    ended_at: float = 0
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # (time, token count) pairs.
    output_tokens: int = 0
    error: str | None = None


def _with_port(config: BenchConfig, default: int) -> str:
    return config.server if ":" in config.server else f"{config.server}:{config.port or default}"


def _certificate(config: BenchConfig) -> Path | None:
    return checked(local_path(config.tls_cert)) if config.tls_cert else None


class GrpcClient:
    """Speaks JetStream's protocol, to our server or to JetStream's."""

    def __init__(self, config: BenchConfig) -> None:
        self.target = _with_port(config, _GRPC_PORT)
        self._metadata = list(bearer_headers(config.api_key).items())
        if certificate := _certificate(config):
            trust = grpc.ssl_channel_credentials(certificate.read_bytes())
            self._channel = grpc.aio.secure_channel(self.target, trust)
        else:
            self._channel = grpc.aio.insecure_channel(self.target)
        self._stub = protocol.Stub(self._channel)

    async def connect(self) -> None:
        """Checks that a server answers, even if only to say that it has no health check."""
        try:
            await self._stub.health_check(protocol.HealthCheckRequest(), timeout=_CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise ConfigError(
                    f"no gRPC server answers at {self.target}; check --server and --port"
                ) from error

    async def send(self, sample: SampleRequest, reply: Reply) -> None:
        """Fills in `reply` as the answer comes, so that a timeout keeps what had arrived."""
        content: dict[str, Any]
        if isinstance(sample.prompt, str):
            content = {"text_content": {"text": sample.prompt}}
        else:
            content = {"token_content": {"token_ids": sample.prompt}}
        request = protocol.DecodeRequest(max_tokens=sample.max_tokens, **content)
        call = self._stub.decode(request, metadata=self._metadata)
        try:
            async for message in call:
                samples = message.stream_content.samples
                if count := len(samples[0].token_ids) if samples else 0:
                    reply.arrivals.append((time.perf_counter(), count))
                    reply.output_tokens += count
        except grpc.aio.AioRpcError as error:
            reply.error = f"{error.code().name}: {error.details()}"

    async def close(self) -> None:
        await self._channel.close()


class OpenAIClient:
    """Speaks `/v1/completions`, to any server that has it."""

    def __init__(self, config: BenchConfig) -> None:
        self._config = config
        self._model = config.model
        try:
            url = httpx.URL(
                config.server
                if "://" in config.server
                else f"http://{_with_port(config, _HTTP_PORT)}"
            )
            self.target = (
                str(url.copy_with(port=config.port or url.port)).rstrip("/").removesuffix("/v1")
            )
            trust = ssl.create_default_context(cafile=_certificate(config))
        except (httpx.InvalidURL, ssl.SSLError) as error:
            raise ConfigError(f"--server or --tls_cert is invalid: {first_line(error)}") from error
        unlimited = httpx.Limits(max_connections=None)
        self._http = httpx.AsyncClient(
            base_url=self.target,
            headers=bearer_headers(config.api_key),
            timeout=None,
            limits=unlimited,
            verify=trust,
        )

    async def connect(self) -> None:
        """Checks that a server answers, and learns its model's name if none was given."""
        try:
            listing = await self._http.get("/v1/models", timeout=_CONNECT_SECONDS)
            self._model = self._model or listing.raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise ConfigError(
                f"cannot list the models at {self.target} ({first_line(error)}); check --server, --port "
                "and --api_key, or give --model"
            ) from error

    def _body(self, sample: SampleRequest) -> dict[str, Any]:
        body = {
            "model": self._model,
            "prompt": sample.prompt,
            "max_tokens": sample.max_tokens,
            "temperature": 0,
            "repetition_penalty": 1,  # Otherwise a server may use its checkpoint's default.
        }
        if self._config.ignore_eos:
            body["ignore_eos"] = True
        if self._config.num_beams > 1:
            return body | {"num_beams": self._config.num_beams}
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    async def send(self, sample: SampleRequest, reply: Reply) -> None:
        """Fills in `reply` as the answer comes, so that a timeout keeps what had arrived."""
        body = self._body(sample)
        finished = False
        usage = None
        try:
            async with self._http.stream("POST", "/v1/completions", json=body) as response:
                if response.is_error:
                    await response.aread()
                    reply.error = f"HTTP {response.status_code}: {response.text[:_MAX_ERROR_CHARS]}"
                    return
                async for line in _data_lines(response, streamed="stream" in body):
                    chunk = json.loads(line)
                    if chunk.get("error"):
                        reply.error = str(chunk["error"])[:_MAX_ERROR_CHARS]
                        return
                    usage = chunk.get("usage") or usage
                    for choice in chunk.get("choices") or ():
                        finished = finished or bool(choice.get("finish_reason"))
                        if choice.get("text"):
                            reply.arrivals.append((time.perf_counter(), 1))
        except (httpx.HTTPError, ValueError) as error:
            reply.error = first_line(error)
            return
        reply.error = None if finished else "the stream ended with no finish reason"
        reply.output_tokens = usage["completion_tokens"] if usage else len(reply.arrivals)
        reply.input_tokens = usage["prompt_tokens"] if usage else reply.input_tokens

    async def close(self) -> None:
        await self._http.aclose()


async def _data_lines(response: httpx.Response, streamed: bool) -> AsyncIterator[bytes]:
    """Yields the JSON of each event, or of the whole body.

    Lines are split as bytes: a JSON string may hold characters that Python takes for line ends.
    """
    if not streamed:
        yield await response.aread()
        return
    rest = b""
    async for part in response.aiter_bytes():
        *lines, rest = (rest + part).split(b"\n")
        for line in lines:
            field, _, data = line.partition(b":")
            if field == b"data" and data.strip() != b"[DONE]":
                yield data
