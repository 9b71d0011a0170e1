"""Answers each line that the output lacks, through the dialects that the server uses."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jetllama.api.config import EngineConfig
from jetllama.api.generation_config import suggested_sampling
from jetllama.batch.fingerprint import model_fingerprint
from jetllama.batch.output import Output, error_line, reply_line
from jetllama.batch.requests import Line, read_lines
from jetllama.errors import (
    ConfigError,
    JetllamaError,
    OverloadedError,
    Param,
    RequestError,
    StepError,
    UnavailableError,
    spelling_params,
)
from jetllama.runtime.startup import start_engine
from jetllama.server.config import ServerConfig
from jetllama.server.dialects.dialect import HttpDialect, ServedModel, http_status
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.server.http.generation import whole_reply
from jetllama.server.metrics import Metrics
from jetllama.server.served_loras import ServedLoras
from jetllama.server.service import Service
from jetllama.util.progress import progress_bar

logger = logging.getLogger(__name__)
_LINES_PER_SLOT = 2  # One runs while the next waits, so the batch stays full.


class Totals(NamedTuple):
    lines: int
    failed: int
    earlier: int  # Lines that an earlier run had answered.


@dataclass
class _Survey:
    """What one pass over the input finds."""

    lines: int = 0
    earlier: int = 0
    repeats: dict[int, int] = field(default_factory=dict)  # The line that first had its custom_id.


def _survey(source: Path, output: Output) -> _Survey:
    """Refuses a file with no request in it, or one that is not what the output answers."""
    survey = _Survey()
    first_with: dict[str, int] = {}
    first_fault = "it is empty"
    for line in read_lines(source):
        survey.lines += 1
        survey.earlier += line.id in output.done
        try:
            first = first_with.setdefault(line.envelope().custom_id, line.number)
        except RequestError as error:
            if survey.lines == 1:
                first_fault = f"line {line.number}: {error}"
            continue
        if first != line.number:
            survey.repeats[line.number] = first
    if not first_with:
        raise ConfigError(
            f"{source} has no request ({first_fault}); each line must be a JSON object with "
            "`custom_id`, `url` and `body`"
        )
    if survey.earlier < len(output.done):
        raise ConfigError(
            f"the output answers {len(output.done) - survey.earlier} line(s) that {source} does not "
            "have, so the input has changed; restore it, or choose another --output"
        )
    return survey


class _Answerer:
    def __init__(
        self,
        service: Service,
        served: ServedModel,
        output: Output,
        survey: _Survey,
        fingerprint: str,
    ) -> None:
        self._fingerprint = fingerprint
        self._service = service
        self._served = served
        self._output = output
        self._repeats = survey.repeats

    async def answer_all(
        self, lines: Iterator[Line], at_once: int, advance: Callable[[], None]
    ) -> None:
        async def work() -> None:
            for line in lines:
                await self._answer(line)
                advance()

        await asyncio.gather(*(work() for _ in range(at_once)))

    async def _answer(self, line: Line) -> None:
        try:
            envelope = line.envelope()
            if line.number in self._repeats:
                raise RequestError(
                    Param("custom_id"), f"repeats that of line {self._repeats[line.number]}"
                )
        except RequestError as error:
            message = f"line {line.number}: {error}"
            self._output.write(error_line(line.id, line.custom_id(), message), failed=True)
            return
        status, body = await self._reply(HTTP_DIALECTS[envelope.url], json.dumps(envelope.body))
        reply = reply_line(line.id, envelope.custom_id, status, body, self._fingerprint)
        self._output.write(reply, failed=status != 200)

    async def _reply(self, kind: type[HttpDialect], body: str) -> tuple[int, bytes]:
        """A line that shared a failed step, or a replica that stopped, is tried again."""
        failed_before = False
        while True:
            try:
                return 200, await self._generate(kind, body.encode())
            except JetllamaError as error:
                if not self._service.client.live:  # It is left for the next run.
                    raise UnavailableError("the engine has stopped; run this again") from error
                if isinstance(error, OverloadedError | UnavailableError):
                    continue
                if isinstance(error, StepError) and not failed_before:
                    failed_before = True
                    continue
                return http_status(error), json.dumps(kind.error_body(error)).encode()

    async def _generate(self, kind: type[HttpDialect], data: bytes) -> bytes:
        dialect, query = kind.read(data, self._served)
        if query.stream:
            raise RequestError(Param("stream"), "cannot be used in a batch")
        with spelling_params(dialect.spelling()):
            requests = await self._service.requests_for(query, len(data))
            async with self._service.stream(requests, streamed=False) as stream:
                return await whole_reply(self._service, dialect, stream)


def run_batch(engine: EngineConfig, source: Path, target: Path) -> Totals:
    """Replies are written as they finish, so their order is not the input's."""
    next(read_lines(source), None)  # An input that cannot be read leaves no output behind.
    with closing(Output(target)) as output:
        survey = _survey(source, output)
        fingerprint = model_fingerprint(engine)
        own_names = {fingerprint, ServerConfig().model_name(engine), *engine.adapter_paths()}
        if output.models - own_names:
            raise ConfigError(
                f"{target} has the answers of another model, or of other adapters, quantization "
                "or template; run it as before, or choose another --output"
            )
        output.resume()
        if survey.earlier < survey.lines:
            logger.info("%d of %d lines to answer", survey.lines - survey.earlier, survey.lines)
            _answer_the_rest(engine, source, output, survey, fingerprint)
        return Totals(survey.lines, output.failed, survey.earlier)


def _answer_the_rest(
    engine: EngineConfig, source: Path, output: Output, survey: _Survey, fingerprint: str
) -> None:
    with closing(start_engine(engine)) as client:
        name = ServerConfig().model_name(engine)
        adapters = ServedLoras(client, engine, [name])
        tokenizer = client.input_processor.tokenizer
        defaults = suggested_sampling(tokenizer.generation_config)
        served = ServedModel(name, tokenizer, defaults, has_adapters=adapters.on)
        service = Service(client, Metrics(None), adapters=adapters)
        answerer = _Answerer(service, served, output, survey, fingerprint)
        lines = (line for line in read_lines(source) if line.id not in output.done)
        at_once = _LINES_PER_SLOT * engine.batch_size * engine.data_parallel
        with progress_bar("Answering", survey.lines, done=survey.earlier) as advance:
            asyncio.run(answerer.answer_all(lines, at_once, advance))
