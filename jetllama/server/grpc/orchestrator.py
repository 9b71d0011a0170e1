"""JetStream's own orchestrator as an `EngineClient`. It is sent only requests that have been checked."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from operator import countOf
from types import SimpleNamespace

from jetllama.api.outputs import Delta, Sink
from jetllama.api.request import Request
from jetllama.engine.jetstream_engine import JetStreamEngine
from jetllama.engine.jetstream_engine.importing import import_jetstream
from jetllama.engine.jetstream_engine.tokenizer import VERBATIM
from jetllama.engine.loading.prefix_queues import generate_queue
from jetllama.errors import OverloadedError, Param, RequestError, UnsupportedError
from jetllama.runtime.client import AdapterInfo, Stats, run_now
from jetllama.runtime.input_processor import InputProcessor
from jetllama.runtime.local_client import request_limits
from jetllama.tokenization.streaming import TextStream


class JetStreamClient:
    def __init__(self, prefill: JetStreamEngine, generate: JetStreamEngine, max_queue: int) -> None:
        orchestrator = import_jetstream("core.orchestrator")
        self._messages = import_jetstream("core.proto.jetstream_pb2")
        self.input_processor = InputProcessor(generate.tokenizer, request_limits(generate.layout))
        self._capacity = generate.layout.sequences + max_queue
        self._longest = prefill.max_prefill_length - 2
        self._runners = {prefill.runner, generate.runner}
        self._tasks: dict[asyncio.Task[None], str] = {}  # Each answer's task, with its tenant.
        self._driver = orchestrator.Driver(
            prefill_engines=[prefill],
            generate_engines=[generate],
            prefill_params=[prefill.load_params()],
            generate_params=[generate.load_params()],
            interleaved_mode=prefill is generate,
            jax_padding=False,
        )
        if prefill is not generate:
            # With fewer than three slots JetStream asks for a queue of 0, which means no limit.
            self._driver._generate_backlogs[0].maxsize = generate_queue(generate.layout.sequences)
        self._orchestrator = orchestrator.LLMOrchestrator(driver=self._driver)

    @property
    def live(self) -> bool:
        return bool(self._driver.live)

    def stats(self) -> Stats:
        """Reads the orchestrator's private queues, since it has no public way to ask."""
        driver = self._driver
        slots = self.input_processor.limits.sequences
        # It holds a slot even while it waits for a request.
        used = min(slots - driver._generate_slots[0].qsize(), len(self._tasks))
        pages = self.input_processor.limits.pages
        return Stats(
            live_replicas=int(self.live),
            waiting=driver._prefill_backlog.qsize(),
            transferring=driver._transfer_backlogs[0].qsize(),
            prefilled=driver._generate_backlogs[0].qsize(),
            load_seconds=sum(runner.load_seconds for runner in self._runners),
            replaced_kernels=[name for each in self._runners for name in each.replaced_kernels],
            slots=slots,
            slots_used=used,
            pages=pages,
            pages_used=pages * used // slots,
        )

    def submit(self, requests: Sequence[Request], sink: Sink) -> Future[None]:
        return run_now(partial(self._start, requests, sink))

    def _start(self, requests: Sequence[Request], sink: Sink) -> None:
        answers = [(request, index) for request in requests for index in range(request.params.n)]
        if (longest := max(len(request.prompt) for request in requests)) > self._longest:
            raise RequestError(
                f"the prompt has {longest} tokens, and JetStream's limit is {self._longest}"
            )
        if len(answers) > self._capacity:
            raise RequestError(Param("n"), f"is {len(answers)}, and the limit is {self._capacity}")
        tenant = requests[0].tenant
        if countOf(self._tasks.values(), tenant) + len(answers) > self._capacity:
            raise OverloadedError("the queue is full; try again shortly")
        for answer in answers:
            task = asyncio.create_task(self._answer(*answer, sink))
            self._tasks[task] = tenant
            task.add_done_callback(self._tasks.pop)

    def cancel(self, request: Request) -> None:
        """JetStream cannot cancel, so the request keeps its slot to the end."""

    def list_adapters(self) -> Future[list[AdapterInfo]]:
        return run_now(list)

    def update_weights(self, path: str) -> Future[int]:
        raise UnsupportedError("JetStream's orchestrator cannot take new weights")

    def change_adapter(self, name: str, path: str | None) -> Future[None]:
        refusal: Future[None] = Future()
        refusal.set_exception(UnsupportedError("JetStream's orchestrator is run with no adapters"))
        return refusal

    def close(self) -> None:
        if self.live:
            self._driver.stop()

    async def _answer(self, request: Request, index: int, sink: Sink) -> None:
        """Ids go in and out, because JetStream's decoding splits characters that span tokens."""
        text = TextStream(self.input_processor.tokenizer, fresh=False)
        # Later JetStreams send the stop token, and 0.2.2 does not.
        stop_ids = self.input_processor.tokenizer.stop_ids
        if request.max_tokens:
            message = self._messages.DecodeRequest(
                max_tokens=request.max_tokens,
                token_content={"token_ids": [VERBATIM, *request.prompt]},
            )
            context = SimpleNamespace(add_done_callback=lambda _: None)
            async for response in self._orchestrator.Decode(message, context):
                for sample in response.stream_content.samples[:1]:
                    if ids := [token for token in sample.token_ids if token not in stop_ids]:
                        sink(request, Delta(index, ids, "".join(map(text.push, ids))))
        sink(request, Delta(index, (), text.flush(), (), "length"))  # JetStream does not say why.
