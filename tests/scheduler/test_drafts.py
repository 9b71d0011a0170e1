import numpy as np
import pytest
import torch

from jetllama import SamplingParams
from tests import checkpoints as ck
from tests.checkpoints import counts_of

PASSAGE = (
    "The keeper climbed the stairs each night, lit the lamp, and wrote the weather in a green book."
)


def test_no_greedy_token_changes(smol):
    llm = ck.small_llm(smol, speculative_tokens=5)
    prompts = [f"{PASSAGE}\n{PASSAGE}\nThe keeper", "a = 1\nb = 2\nc = 3\n", ck.QUESTIONS[1]]
    for result in llm.generate(prompts, ck.greedy(48)):
        tokens = result.token_ids
        assert tokens == ck.oracle_choices(smol, result.prompt_token_ids, tokens)
        assert len(tokens) == 48
    counts = counts_of(llm)
    assert 20 < counts["accepted_draft_tokens"] < counts["draft_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_seeded_samples_and_their_logprobs_are_those_without_drafts(tiny, portable):
    plain, drafting = (
        ck.small_llm(tiny, speculative_tokens=k, portable_kernels=portable) for k in (0, 4)
    )
    params = [
        SamplingParams(
            seed=seed, top_k=2, temperature=0.3, max_tokens=200, ignore_eos=True, logprobs=0
        )
        for seed in range(3)
    ]
    for ours, theirs in zip(*(llm.generate([[5, 6]] * 3, params) for llm in (drafting, plain))):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        logprobs = [
            [entry.logprob for entry in result.outputs[0].logprobs] for result in (ours, theirs)
        ]
        np.testing.assert_allclose(*logprobs, atol=1e-3)
    assert counts_of(drafting)["accepted_draft_tokens"] > 0


def test_the_sampled_distribution_is_the_models(smol):
    """Once " red" is sampled, the draft is " apples.": neither token may become likelier for it."""
    llm, draws = ck.small_llm(smol, speculative_tokens=3, batch_size=1, dtype="bfloat16"), 150
    prompt = llm.tokenizer.encode(
        "I like red apples. I like red cars. I like red cars. I like red apples. I like"
    )
    path = llm.tokenizer.encode(" red apples")
    expected = (
        torch.tensor(ck.oracle_logits(smol, prompt + path)[-3:])
        .softmax(-1)[range(3), [*path, prompt[-3]]]
        .cumprod(0)
        .numpy()
    )
    params = (SamplingParams(seed=seed, max_tokens=5, ignore_eos=True) for seed in range(draws))
    results = [llm.generate(prompt, each)[0] for each in params]
    followed = np.cumprod(
        [np.array(r.token_ids[:3]) == [*path, prompt[-3]] for r in results], axis=1
    ).sum(0)
    assert (
        np.abs(followed - draws * expected) < 3.5 * np.sqrt(draws * expected * (1 - expected))
    ).all()
    counts = counts_of(llm)
    assert 10 < counts["accepted_draft_tokens"] < counts["draft_tokens"] / 2
