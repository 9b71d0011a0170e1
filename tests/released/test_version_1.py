"""Checkpoints that release 0.1 wrote, and the answers that it gave from them.

Never write these files again: they stand for the checkpoints that users have.
"""

import json
from pathlib import Path

import pytest

from tests import checkpoints as ck

VERSION_1 = Path(__file__).parent / "version_1"
STORED_AS = [
    "unquantized",
    "int8_per_channel",
    "int8_blockwise",
    "int4_blockwise",
    "fp8_e4m3",
    "fp8_e5m2",
]


@pytest.mark.parametrize("stored_as", STORED_AS)
@pytest.mark.parametrize(
    "flags", [{}, {"portable_kernels": True, "tensor_parallel": None}], ids=["native", "sharded"]
)
def test_it_gives_the_answer_that_it_gave(stored_as, flags):
    expected = json.loads((VERSION_1 / stored_as / "expected.json").read_text())
    with ck.small_llm(VERSION_1 / stored_as, **flags) as llm:
        (result,) = llm.chat([{"role": "user", "content": "Why?"}], ck.greedy(12, logprobs=0))
    assert (result.prompt_token_ids, result.token_ids) == (expected["prompt"], expected["answer"])
    logprobs = [each.logprob for each in result.outputs[0].logprobs]
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)
