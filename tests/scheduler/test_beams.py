import httpx
import pytest

from jetllama import RequestError, SamplingParams
from jetllama.chat.templates import encode_chat
from tests import checkpoints as ck
from tests.checkpoints import counts_of, is_idle
from tests.processes import SMALL, eventually, jetllama, serving

SHORT = [
    "What is 2 + 2?",
    "What is the capital of Japan?",
    "Say hello.",
    "Is ice cold?",
    "Name one colour.",
]


def test_four_beams_give_the_sequences_of_transformers(smol):
    llm = ck.small_llm(smol, batch_size=10)
    prompts = [
        encode_chat(llm.tokenizer, [{"role": "user", "content": q}]) for q in ck.QUESTIONS + SHORT
    ]
    results = llm.generate(prompts, SamplingParams(num_beams=4, max_tokens=16))
    for prompt, result in zip(prompts, results):
        assert result.token_ids == ck.oracle_greedy(smol, prompt, 16, num_beams=4, eos_token_id=2)
    assert {result.finish_reason for result in results} == {"stop", "length"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length_penalty", "flags"),
    [(1.0, {"portable_kernels": True}), (0.0, {}), (2.0, {"cache_tokens": 256})],
)
def test_beams_beside_ordinary_requests_with_any_length_penalty(tiny, length_penalty, flags):
    llm, stops = ck.small_llm(tiny, batch_size=10, **flags), list(range(1, 9))
    prompts = [ck.random_ids(13 + 5 * seed, seed) for seed in range(8)]
    beams = SamplingParams(
        num_beams=3, max_tokens=40, length_penalty=length_penalty, stop_token_ids=stops
    )
    results = llm.generate(prompts, [beams, ck.greedy(40)] * 4)
    options = {"num_beams": 3, "length_penalty": length_penalty, "eos_token_id": stops}
    for index, (prompt, result) in enumerate(zip(prompts, results)):
        assert result.token_ids == ck.oracle_greedy(
            tiny, prompt, 40, **({} if index % 2 else options)
        )
    assert bool(counts_of(llm)["preemptions"]) == ("cache_tokens" in flags)


def test_beams_share_the_prompts_pages(tiny, monkeypatch):
    llm, used = ck.small_llm(tiny, max_cache_length=2048), []
    ck.before_each_step(monkeypatch, lambda *_: used.append(llm.client.stats().pages_used))
    (result,) = llm.generate(ck.random_ids(1000), ck.greedy(16, num_beams=4, n=4, logprobs=0))
    totals = [sum(entry.logprob for entry in output.logprobs) for output in result.outputs]
    assert totals == sorted(set(totals), reverse=True)
    assert 64 < max(used) < 1.5 * 64
    eventually(lambda: is_idle(llm))


def test_a_search_with_no_limit_gets_what_the_cache_has_room_for(tiny):
    llm = ck.small_llm(tiny, cache_tokens=256)
    (result,) = llm.generate(ck.random_ids(40), ck.greedy(None, num_beams=4))
    assert len(result.token_ids) == (2 + 3) * 16 - 40  # Two pages shared, and three for each.
    with pytest.raises(RequestError, match="4 beams of 41 tokens do not fit"):
        llm.generate(ck.random_ids(40), ck.greedy(41, num_beams=4))


@pytest.mark.parametrize(
    "options", [{"top_p": 0.5}, {"stop": "x"}, {"n": 3}, {"temperature": 0.5}, {"regex": "a"}]
)
def test_options_that_beams_would_ignore_are_refused(options):
    with pytest.raises(RequestError, match=f"`{next(iter(options))}` can"):
        SamplingParams(num_beams=2, **options)


@pytest.mark.slow
def test_over_http_a_cancelled_search_frees_its_pages_and_streaming_is_refused(tiny):
    body = {"prompt": "Why?", "num_beams": 4, "max_tokens": 6, "ignore_eos": True}
    with serving(tiny, "--max_cache_length=16384") as server:
        url = f"{server.url}/v1/completions"
        text = httpx.post(url, json=body).json()["choices"][0]["text"]
        for refused in ({"stream": True}, {"num_beams": 5}):
            assert "num_beams" in httpx.post(url, json=body | refused).json()["error"]["message"]
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=body | {"max_tokens": 16000}, timeout=0.5)
        eventually(lambda: server.metric("jetllama_pages_used") == 0)
        assert server.metric("jetstream_request_success_count_total") == 1
    flags = ["--num_beams=4", "--raw", "--prompt=Why?", "--max_tokens=6"]
    assert (
        jetllama(
            "chat", f"--checkpoint_path={tiny}", *SMALL, *flags, encoding="utf-8"
        ).stdout.split()
        == text.split()
    )
