"""Checkpoints that releases wrote, and the answers that they gave from them.

Never write these files again: they stand for the checkpoints that users have.
"""

import json
from pathlib import Path

import pytest

from tests import checkpoints as ck
from tests.images.pictures import asking, noise

pytestmark = pytest.mark.one_size_of_step
STORED_AS = {
    "version_1": [
        "unquantized",
        "int8_per_channel",
        "int8_blockwise",
        "int4_blockwise",
        "fp8_e4m3",
        "fp8_e5m2",
    ],
    "version_2": [
        "unquantized",
        "int4_blockwise",
        "experts_int8",
        "gemma_fp8",
        "gguf",
        "gptq_act_order",
    ],
    "version_3": ["long_rope", "sinks_int8", "recurrent_int8", "shared_caches"],
}
FOLDERS = [f"{version}/{name}" for version, names in STORED_AS.items() for name in names]


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize(
    "flags", [{}, {"portable_kernels": True, "tensor_parallel": None}], ids=["native", "sharded"]
)
def test_it_gives_the_answer_that_it_gave(name, flags):
    folder = Path(__file__).parent / name
    expected = json.loads((folder / "expected.json").read_text())
    with ck.small_llm(folder, **flags) as llm:
        (result,) = llm.chat([{"role": "user", "content": "Why?"}], ck.greedy(12, logprobs=0))
    assert (result.prompt_token_ids, result.token_ids) == (expected["prompt"], expected["answer"])
    logprobs = [each.logprob for each in result.outputs[0].logprobs]
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def stored_with_expected(name):
    folder = Path(__file__).parent / "version_3" / name
    return ck.small_llm(folder), json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_a_model_with_a_vision_tower_gives_the_answer_that_it_gave(name):
    llm, expected = stored_with_expected(name)
    with llm:
        (result,) = llm.chat(asking(noise()), ck.greedy(6, logprobs=0))
    assert (result.prompt_token_ids, result.token_ids) == (expected["prompt"], expected["answer"])
    logprobs = [each.logprob for each in result.outputs[0].logprobs]
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def test_an_embedder_and_a_reranker_give_what_they_gave():
    for name, ask in (
        ("embedder", lambda llm: llm.embed("Why?")[0].tolist()),
        ("reranker", lambda llm: llm.score("Why?", ["Because.", "No."])),
    ):
        llm, expected = stored_with_expected(name)
        with llm:
            assert ask(llm) == pytest.approx(expected, abs=1e-3)
