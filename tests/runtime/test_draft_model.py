"""Speculation with a draft model, on the real engine."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jetllama import ConfigError, SamplingParams
from jetllama.runtime.draft_model import _Acceptance
from tests import checkpoints as ck

pytestmark = pytest.mark.one_size_of_step
PROMPTS = [ck.random_ids(5 + 23 * seed, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def near(tiny, tmp_path_factory):
    """A draft that is often right, and not always."""
    folder = ck.edited_copy(tiny, tmp_path_factory.mktemp("near"))
    random = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    noisy = {k: v + random.normal(0, 0.006, v.shape).astype(v.dtype) for k, v in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def plain(tiny):
    with ck.small_llm(tiny) as llm:
        yield llm


def answers(llm, params, prompts=PROMPTS):
    return [result.token_ids for result in llm.generate(prompts, params)]


def acceptance(llm):
    counts = ck.counts_of(llm)
    return counts["accepted_draft_tokens"] / counts["draft_tokens"]


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel": 2, "portable_kernels": True}], ids=str)
def test_no_token_changes_greedy_sampled_or_constrained(tiny, near, plain, flags):
    with ck.small_llm(tiny, draft_checkpoint_path=near, **flags) as llm:
        for params in (
            ck.greedy(70),
            ck.greedy(70, temperature=0.8, top_p=0.9, seed=3),
            SamplingParams(max_tokens=30, temperature=0, regex="[a-z ]{60}"),
        ):
            expected = answers(plain, params)
            assert answers(llm, params) == expected
            assert answers(llm, params, PROMPTS[3:]) == expected[3:]
        assert 0.2 < acceptance(llm) < 0.95 and ck.is_idle(llm)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, temperature):
    """So the draft's cache holds what it should, through chunks, shared pages and new answers."""
    with ck.small_llm(tiny, draft_checkpoint_path=tiny) as llm:
        llm.warm_up()
        compiled = llm.client.stats().programs
        for prompts in (PROMPTS, PROMPTS[2:], [PROMPTS[3]] * 3):
            answers(llm, ck.greedy(60, temperature=temperature, seed=1), prompts)
        assert acceptance(llm) == 1 and llm.client.stats().programs == compiled


def test_only_the_sequences_that_fit_the_draft_s_cache_are_drafted_for(tiny, near, plain):
    flags = {"batch_size": 16, "max_cache_length": 160, "cache_tokens": 640, "max_batch_tokens": 64}
    with ck.small_llm(tiny, draft_checkpoint_path=near, **flags) as llm:
        assert answers(llm, ck.greedy(70)) == answers(plain, ck.greedy(70))
        assert acceptance(llm) > 0.2 and ck.is_idle(llm)


def test_under_load_the_draft_model_does_not_run(tiny, near, monkeypatch):
    with ck.small_llm(tiny, draft_checkpoint_path=near, batch_size=16, max_batch_tokens=64) as llm:
        runners = set()
        ck.before_each_step(monkeypatch, lambda runner, *_: runners.add(runner))
        answers(llm, ck.greedy(20), [[5, token] for token in range(8)])
        assert [runner.layout for runner in runners] == [llm.layout]


def test_drafts_grow_when_they_are_right_and_shrink_when_they_are_wrong():
    lengths = []
    for answer in ([1, 2, 3], [9, 9, 9]):
        record = _Acceptance()
        for _ in range(10):
            record.guess = [1, 2, 3]
            record.judge(answer)
        lengths.append(record.best_length(8, cost=0.1))
    assert lengths[0] == 8 and lengths[1] == 1 and 1 < _Acceptance().best_length(8, cost=0.1) < 8


def test_a_draft_goes_on_only_while_the_draft_model_is_sure_of_it():
    record = _Acceptance()
    assert record.repays_another(math.log(0.9), most=5, cost=0.1)
    assert not record.repays_another(math.log(0.02), most=5, cost=0.1)


def test_a_draft_with_another_tokenizer_is_refused(tiny, tmp_path):
    other = ck.edited_copy(tiny, tmp_path)
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(
        text.replace('"!": 2', '"!": 4').replace('"#": 4', '"#": 2')
    )
    with pytest.raises(ConfigError, match="another tokenizer: its token 2 is b'#'"):
        ck.small_llm(tiny, draft_checkpoint_path=other)
