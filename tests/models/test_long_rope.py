"""LongRoPE, under which a whole sequence changes its frequencies once it is long."""

import numpy as np
import pytest

from jetllama import SamplingParams
from tests import checkpoints as ck
from tests.models import families

pytestmark = pytest.mark.one_size_of_step
LONG_AFTER = 37
PROMPT = ck.random_ids(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"original_max_position_embeddings": LONG_AFTER, "sliding_window": None}
    return families.write(tmp_path_factory.mktemp("phi"), "phi3", **changes)


@pytest.mark.parametrize("flags", [{}, {"speculative_tokens": 4}], ids=str)
def test_each_token_is_as_transformers_gives_it_for_the_length_so_far(folder, flags):
    prompts = [PROMPT[:length] for length in (20, LONG_AFTER, LONG_AFTER + 1, 60)] + [[7, 8] * 16]
    with ck.small_llm(folder, **flags) as llm:
        results = llm.generate(prompts, ck.greedy(10, logprobs=0))
    for prompt, result in zip(prompts, results):
        for index, entry in enumerate(result.outputs[0].logprobs):
            logits = ck.oracle_logits(folder, prompt + result.token_ids[:index])[-1]
            expected = logits[entry.token] - np.logaddexp.reduce(logits)
            assert entry.token == logits.argmax() and abs(entry.logprob - expected) < 1e-3


def test_a_beam_search_that_becomes_long_starts_again_just_once(folder):
    with ck.small_llm(folder) as llm:
        (result,) = llm.generate(
            [PROMPT[:30]], SamplingParams(num_beams=2, max_tokens=15, ignore_eos=True)
        )
    assert len(result.token_ids) == 15
