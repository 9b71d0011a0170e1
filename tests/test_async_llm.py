import asyncio
import sys

import pexpect
import pytest

from jetllama import AsyncLLM, RequestError
from tests import checkpoints as ck
from tests.processes import eventually

SMALL = {"dtype": "float32", "tensor_parallel": 1, "batch_size": 4, "max_batch_tokens": 32}
MESSAGES = [{"role": "user", "content": "Why?"}]


def test_tasks_share_an_engine_and_get_the_oracles_tokens(tiny):
    prompts = [ck.random_ids(5 + seed, seed) for seed in range(6)]

    async def main():
        async with AsyncLLM(model=tiny, **SMALL) as llm:
            each = await asyncio.gather(*(llm.generate(one, ck.greedy(9)) for one in prompts))
            (chat,) = await llm.chat(MESSAGES, ck.greedy(9))
            streamed = [delta.text async for delta in llm.stream(MESSAGES, ck.greedy(9))]
            with pytest.raises(RequestError, match="empty"):
                await llm.generate("")
        assert "".join(streamed) == chat.text and len(streamed) == 9
        return [result.token_ids for (result,) in each]

    assert asyncio.run(main()) == [ck.oracle_greedy(tiny, prompt, 9) for prompt in prompts]


def test_cancelling_a_task_or_closing_a_stream_frees_the_engine(tiny):
    async def main(llm):
        task = asyncio.create_task(llm.generate([5], ck.greedy(8000)))
        stream = llm.stream([6], ck.greedy(8000))
        await anext(stream)
        await asyncio.to_thread(eventually, lambda: llm.client.stats().slots_used == 2)
        task.cancel()
        await stream.aclose()

    llm = AsyncLLM(tiny, max_cache_length=8192, **SMALL)
    asyncio.run(main(llm))
    eventually(lambda: ck.is_idle(llm))
    assert ck.counts_of(llm)["steps"] < 4000


@pytest.mark.slow
def test_generate_draws_a_bar_on_a_terminal_unless_told_not_to(tiny):
    script = (
        f"from jetllama import LLM; llm = LLM({str(tiny)!r}, **{SMALL}); print('LOADED')\n"
        "llm.generate(['a', 'b', 'c'], progress=False); print('QUIET')\n"
        "llm.generate(['a', 'b', 'c'])"
    )
    output = pexpect.spawn(sys.executable, ["-c", script], timeout=200, encoding="utf-8").read()
    quiet, drawn = output.split("LOADED")[1].split("QUIET")
    assert "Generating" not in quiet and "Generating" in drawn and "3/3" in drawn
