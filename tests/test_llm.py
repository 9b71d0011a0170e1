import gc
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
import torch

from jetllama import LLM, ConfigError, RequestError, SamplingParams
from jetllama.errors import StepError, UnavailableError
from tests import checkpoints as ck
from tests.chat.toolbox import QUESTION, tool
from tests.checkpoints import counts_of, greedy, is_idle, random_ids
from tests.processes import eventually

L = 256


@pytest.fixture(scope="module")
def llm(tiny):
    with ck.small_llm(tiny) as engine:
        yield engine


def test_three_times_as_many_requests_as_slots_each_equal_their_solo_run(tiny, llm):
    prompts = [random_ids(3 + 9 * i, seed=i) for i in range(12)]
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(20))):
        assert result.token_ids == ck.oracle_greedy(tiny, prompt, 20)
        assert result.text == llm.tokenizer.decode(result.token_ids)


def test_chunked_equals_whole_and_a_prefix_hit_equals_a_miss(tiny, llm):
    prompt = random_ids(200, seed=50)
    whole = ck.small_llm(tiny, max_batch_tokens=256).generate(prompt, greedy(20))[0]
    miss, hit = (llm.generate(prompt, greedy(20))[0] for _ in range(2))
    assert (miss.cached_tokens, hit.cached_tokens) == (0, 192)
    assert whole.token_ids == miss.token_ids == hit.token_ids == ck.oracle_greedy(tiny, prompt, 20)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1, "seed": 3, "frequency_penalty": 1, "repetition_penalty": 1.3}],
)
def test_a_preempted_request_equals_an_undisturbed_one(tiny, llm, options):
    prompts, params = [random_ids(20, seed=i) for i in range(4)], greedy(120, **options)
    cramped = ck.small_llm(tiny, cache_tokens=L)
    results = cramped.generate(prompts, params)
    assert counts_of(cramped)["preemptions"] > 0
    assert [r.token_ids for r in results] == [llm.generate(p, params)[0].token_ids for p in prompts]


def test_prompts_at_the_limit_are_never_cut(llm):
    for length, wanted, given in ((L - 10, 200, 10), (L - 1, 5, 1), (L, 5, 0)):
        (result,) = llm.generate(random_ids(length), greedy(wanted))
        assert (len(result.token_ids), result.finish_reason) == (given, "length")
    with pytest.raises(RequestError, match=f"{L + 1} tokens, and the limit is {L}"):
        llm.generate(random_ids(L + 1))


def test_a_bad_request_fails_alone(tiny, llm):
    healthy = llm.stream([5, 6], greedy(30))
    tokens = list(next(healthy).token_ids)
    for prompt in ("", [[]], [301], [-1], [[1.5]], "\ud800"):
        with pytest.raises(RequestError):
            llm.generate(prompt)
    for options in (
        {"temperature": float("nan")},
        {"top_p": 2},
        {"n": 0},
        {"stop": ""},
        {"logit_bias": {999: 1}},
    ):
        with pytest.raises(RequestError, match=f"^`{next(iter(options))}` "):
            llm.generate([5], SamplingParams(**options))
    assert tokens + [t for delta in healthy for t in delta.token_ids] == ck.oracle_greedy(
        tiny, [5, 6], 30
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("quantize_weights", "False"), ("batch_size", "4"), ("batch_size", 1.5), ("size", 8)],
)
def test_a_keyword_of_the_wrong_type_is_refused(tiny, name, value):
    with pytest.raises(ConfigError, match=f"^{name} is {value!r}; input should be a valid"):
        LLM(tiny, **{name: value})


@pytest.mark.parametrize("top_k", [{}, {"top_k": 0}, {"top_k": -1}])
def test_outputs_vary_when_top_k_is_off(llm, top_k):
    (result,) = llm.generate([5], SamplingParams(temperature=1.5, n=4, ignore_eos=True, **top_k))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4


def test_a_seed_gives_the_same_answer_in_any_company(llm):
    mine = SamplingParams(seed=11, top_p=0.9, n=2, max_tokens=24, ignore_eos=True)
    (alone,) = llm.generate([5, 6], mine)
    others = [SamplingParams(top_k=3), greedy(9, presence_penalty=1), SamplingParams(logprobs=2)]
    assert llm.generate([[7], [8] * 40, [9], [5, 6]], [*others, mine])[-1].outputs == alone.outputs


def test_penalties_and_bias_follow_their_definitions(tiny, llm):
    prompt = random_ids(60, vocab=80)
    (result,) = llm.generate(prompt, greedy(40, repetition_penalty=1.7))
    assert result.token_ids == ck.oracle_greedy(tiny, prompt, 40, repetition_penalty=1.7)
    (result,) = llm.generate(
        prompt, greedy(40, presence_penalty=0.5, frequency_penalty=0.3, logit_bias={9: 4, 10: 4})
    )
    logits = ck.oracle_logits(tiny, prompt + result.token_ids)[len(prompt) - 1 :]
    for step, token in enumerate(result.token_ids):
        uses = np.bincount(np.array(result.token_ids[:step], int), minlength=301)
        scores = logits[step] - 0.3 * uses - 0.5 * (uses > 0) + 4 * np.isin(np.arange(301), [9, 10])
        assert token == scores.argmax()


def test_stop_ids_and_strings_end_an_answer(llm):
    (free,) = llm.generate([5], greedy(30))
    (stopped,) = llm.generate([5], greedy(30, stop_token_ids=[free.token_ids[4]]))
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:5], "stop")
    stop = next(c for c in free.text[5:] if c.isascii())
    (stopped,) = llm.generate([5], greedy(30, stop=stop))
    assert (stopped.text, stopped.finish_reason) == (free.text.split(stop)[0], "stop")
    (ended,) = llm.generate([5], SamplingParams(logit_bias={1: 100}))
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([1], "", "stop")


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_of_prompt_and_answer_match_transformers(tiny, llm, count):
    prompt = random_ids(70)
    llm.generate(prompt, greedy(1))  # Cached pages must not hide any of the prompt.
    (result,) = llm.generate(prompt, greedy(count, logprobs=2, prompt_logprobs=2))
    ids = prompt + result.token_ids
    expected = torch.tensor(ck.oracle_logits(tiny, ids)).log_softmax(-1)
    entries = result.prompt_logprobs + result.outputs[0].logprobs
    assert len(result.token_ids) == count and [entry.token for entry in entries] == ids[1:]
    for entry, row in zip(entries, expected):
        assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-3)
        assert list(entry.top) == row.topk(2).indices.tolist()


def test_leaving_frees_every_page_within_two_steps(llm, monkeypatch):
    permits = threading.Semaphore(3)
    ck.before_each_step(monkeypatch, lambda *_: permits.acquire())
    stream = llm.stream([5], greedy(200, n=6))  # Four run and two wait.
    try:
        next(stream)
        stream.close()
        permits.release(2)
        eventually(lambda: is_idle(llm))
    finally:
        permits.release(1000)


def test_a_slow_reader_holds_no_pages(tiny, llm):
    stream = llm.stream([5, 6], greedy(100))
    tokens = list(next(stream).token_ids)
    eventually(lambda: is_idle(llm))
    llm.generate([random_ids(L - 1, seed) for seed in range(4)], greedy(1))  # Reuses every page.
    tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == ck.oracle_greedy(tiny, [5, 6], 100)


def test_a_failed_step_fails_its_own_requests_and_the_engine_recovers(tiny, monkeypatch):
    llm = ck.small_llm(tiny, batch_size=1)

    def fragile(_, state, step):
        if step.spans[0].tokens == [13]:
            state.kv_cache[0].values.delete()
            raise RuntimeError("device lost")

    ck.before_each_step(monkeypatch, fragile)
    prompt = random_ids(40)
    for _ in range(4):
        with pytest.raises(StepError):
            llm.generate([13])
        assert llm.generate(prompt, greedy(8))[0].token_ids == ck.oracle_greedy(tiny, prompt, 8)
    for _ in range(3):
        with pytest.raises(StepError):
            llm.generate([13])
    with pytest.raises(UnavailableError):
        llm.generate(prompt)


def test_a_thousand_mixed_requests_leak_nothing_and_compile_nothing(llm):
    choices = {
        "temperature": [0, 0.7, 1.5], "top_k": [0, 5], "top_p": [1, 0.5], "min_p": [0, 0.1],
        "seed": [None, 1], "repetition_penalty": [1, 1.2], "presence_penalty": [0, 1],
        "frequency_penalty": [0, -1], "logit_bias": [{}, {7: 3}], "stop": [(), ["e", "ab"]],
        "stop_token_ids": [(), [7]], "ignore_eos": [False, True], "n": [1, 1, 2],
        "logprobs": [None, 3], "prompt_logprobs": [None, None, 1], "max_tokens": [0, 1, 5, 12],
    }  # fmt: skip

    def one(seed):
        rng = random.Random(seed)
        params = SamplingParams(**{name: rng.choice(values) for name, values in choices.items()})
        stream = llm.stream(random_ids(rng.randint(1, 70), seed % 40), params)
        ended = [delta.finish_reason for delta in ([next(stream)] if seed % 5 == 0 else stream)]
        stream.close()
        return seed % 5 == 0 or sum(map(bool, ended)) == params.n

    def burst(seeds):
        with ThreadPoolExecutor(8) as threads:
            assert all(threads.map(one, seeds))
        eventually(lambda: is_idle(llm))
        gc.collect()
        return psutil.Process().memory_info().rss

    llm.warm_up()
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        before, after = burst(range(200)), burst(range(200, 1000))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles == [] and after - before < 32 << 20


def test_among_many_prompts_the_error_gives_the_index_of_the_bad_one(llm):
    prompts = [[5]] * 137 + [random_ids(L + 1)] + [[5]] * 62
    with pytest.raises(RequestError, match=r"257 tokens.*\(at index 137 of 200 prompts\)"):
        llm.generate(prompts)
    with pytest.raises(RequestError, match=r"`role`.*\(at index 1 of 2 prompts\)"):
        llm.chat([[{"role": "user", "content": "Hi"}], [{"content": "Hi"}]])


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_not_a_hang(tiny):
    script = f"""
import os, jetllama
llm = jetllama.LLM({str(tiny)!r}, max_cache_length=32)
if os.fork() == 0:
    for use in (lambda: llm.generate([5]), llm.warm_up, lambda: jetllama.LLM({str(tiny)!r})):
        try:
            use()
        except jetllama.JetllamaError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(len(llm.generate([5], jetllama.SamplingParams(ignore_eos=True))[0].token_ids))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert done.stdout.count("was forked") == 3 and done.stdout.endswith("16\n"), done.stderr


def test_chat_calls_tools_and_takes_its_own_message_back(tiny):
    llm = ck.small_llm(tiny, max_cache_length=1024)
    tools = [tool("pick", "Pick one.", colour={"enum": ["red", "green"]})]
    params = SamplingParams(max_tokens=200, n=3, seed=0)
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (first,) = llm.chat([QUESTION], params, **options)
    for output in first.outputs:
        (call,) = output.tool_calls
        assert (output.finish_reason, output.text, call["function"]["name"]) == (
            "tool_calls",
            "",
            "pick",
        )
        assert json.loads(call["function"]["arguments"])["colour"] in ("red", "green")
    result = {
        "role": "tool",
        "tool_call_id": call["id"],
        "content": [{"type": "text", "text": "Good."}],
    }
    (second,) = llm.chat([QUESTION, output.message, result], ck.greedy(1), tools=tools)
    prompt = llm.tokenizer.decode(second.prompt_token_ids)
    assert json.dumps(json.loads(call["function"]["arguments"])) in prompt and "Good." in prompt
