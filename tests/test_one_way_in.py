"""One conversation with tools gets the same answer by every way in."""

import asyncio
import json

import openai
import pytest

from jetllama import LLM, AsyncLLM, Completion, RequestError, SamplingParams
from jetllama.batch.run import run_batch
from tests import checkpoints as ck
from tests.chat.chat_templates import source_of
from tests.chat.toolbox import QUESTION, tool
from tests.processes import serving

OPTIONS = {
    "tools": [tool("pick", "Pick one.", colour={"enum": ["red", "green", "blue"]})],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that must reason, and has a token to end that with."""
    folder = ck.write_tiny(
        tmp_path_factory.mktemp("reasons"), max_position_embeddings=1024, vocab_size=304
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ending = {"id": len(tokenizer["model"]["vocab"]), "content": "</think>", "special": False}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | ending)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(source_of("reasoning") + "<think>")
    return folder


def gist(message, finish_reason):
    """All of an answer but its calls' ids, which are random."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], function["arguments"]) for function in functions]
    return message.get("reasoning_content"), message["content"] or "", calls, finish_reason


def of_deltas(deltas):
    whole = Completion()
    for delta in deltas:
        whole.add(delta)
    return gist(whole.message, whole.finish_reason)


def of_reply(reply):
    (choice,) = reply["choices"]
    return gist(choice["message"], choice["finish_reason"])


@pytest.mark.slow
def test_http_a_batch_file_chat_and_stream_give_the_same_reasoning_and_call(folder, tmp_path):
    config = ck.small_config(folder, max_cache_length=1024)
    with LLM(**vars(config)) as llm:
        (ending,) = llm.tokenizer.encode_with_specials("</think>")
        sampling = {"max_tokens": 300, "seed": 5, "temperature": 1.0, "logit_bias": {ending: 3}}
        params = SamplingParams(**sampling)
        (whole,) = llm.chat([QUESTION], params, **OPTIONS)[0].outputs
        answers = {"LLM.stream": of_deltas(llm.stream([QUESTION], params, **OPTIONS))}
    expected = gist(whole.message, whole.finish_reason)
    reasoning, text, ((name, arguments),), finish_reason = expected
    assert reasoning and (text, name, finish_reason) == ("", "pick", "tool_calls")
    assert json.loads(arguments)["colour"] in ("red", "green", "blue")

    async def stream():
        async with AsyncLLM(**vars(config)) as llm:
            return [delta async for delta in llm.stream([QUESTION], params, **OPTIONS)]

    answers["AsyncLLM.stream"] = of_deltas(asyncio.run(stream()))

    body = {"model": "m", "messages": [QUESTION], **sampling, **OPTIONS}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    run_batch(config, source, target)
    answers["batch"] = of_reply(json.loads(target.read_text())["response"]["body"])

    with serving(folder, "--max_cache_length=1024") as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        answers["HTTP"] = of_reply(chat.create(**body).model_dump())
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**body, stream=True):
            state.handle_chunk(chunk)
        answers["HTTP, streamed"] = of_reply(state.current_completion_snapshot.model_dump())
    assert answers == dict.fromkeys(answers, expected)


def test_a_raw_prompt_cannot_be_streamed_with_tools(tiny):
    with (
        ck.small_llm(tiny) as llm,
        pytest.raises(RequestError, match="`tools` needs a conversation"),
    ):
        llm.stream("Why?", tools=OPTIONS["tools"])
