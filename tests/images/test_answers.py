"""Models that read images, against `transformers`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jetllama import RequestError
from tests import checkpoints as ck
from tests.converting import convert
from tests.images import pictures
from tests.images.pictures import asking, noise

pytestmark = pytest.mark.one_size_of_step
PARAMS = ck.greedy(6, logprobs=0)


@pytest.fixture(scope="module", params=["idefics3", "gemma3"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def llm(folder):
    with ck.small_llm(folder, max_batch_tokens=16) as running:  # So prompts come in chunks.
        yield running


def logprobs_of(result):
    return [each.logprob for each in result.outputs[0].logprobs]


def assert_matches(llm, folder, messages, count=6):
    (result,) = llm.chat(messages, ck.greedy(count, logprobs=0))
    prompt, tokens, logprobs = pictures.oracle_answer(folder, messages, count)
    assert (result.prompt_token_ids, result.token_ids) == (prompt, tokens)
    assert np.abs(np.subtract(logprobs_of(result), logprobs)).max() < 1e-3
    return result


def test_one_image_and_two_match_and_so_does_a_later_turn(llm, folder):
    assert_matches(llm, folder, asking(noise(40, 130, seed=1), noise(seed=2)))
    first = asking(noise(), question="Say all that there is to say of this picture. " * 2)
    assert_matches(llm, folder, first)
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}
    later = assert_matches(llm, folder, [*first, reply, *asking(noise(seed=3))])
    assert later.cached_tokens > 0


def test_two_devices_and_a_converted_checkpoint_match(folder, tmp_path):
    with ck.small_llm(convert(folder, tmp_path), tensor_parallel=2, portable_kernels=True) as llm:
        assert_matches(llm, folder, asking(noise(), noise(seed=1)))


def test_two_pictures_under_one_question_share_no_page(llm, folder):
    question = "A question that is long enough to fill several pages of the cache. " * 2
    first, second = (asking(noise(seed=seed), question=question) for seed in (4, 5))
    results = [assert_matches(llm, folder, each) for each in (first, second, first)]
    before_image = results[0].prompt_token_ids.index(llm.layout.model.vision.placeholder)
    assert results[0].prompt_token_ids == results[1].prompt_token_ids
    assert results[1].cached_tokens <= before_image < results[2].cached_tokens
    assert logprobs_of(results[0]) == logprobs_of(results[2]) != logprobs_of(results[1])


def test_a_repeated_image_is_not_encoded_again(llm):
    counts = [ck.counts_of(llm)["tiles_encoded"]]
    for system in ("One.", "Another, so that no page is shared."):
        llm.chat([{"role": "system", "content": system}, *asking(noise(seed=6))], PARAMS)
        counts.append(ck.counts_of(llm)["tiles_encoded"])
    assert counts[0] < counts[1] == counts[2]


def test_an_answer_is_the_same_alone_and_in_a_batch(llm, folder):
    chats = [asking(noise(seed=7)), asking(), asking(noise(seed=8), noise(30, 30, seed=7))]
    with ck.small_llm(folder, max_batch_tokens=16) as other, ThreadPoolExecutor(1) as thread:
        busy = thread.submit(other.generate, "Go on", ck.greedy(200))
        together = other.chat(chats, PARAMS)
        busy.result()
    alone = [llm.chat(chat, PARAMS)[0] for chat in chats]
    assert list(map(logprobs_of, together)) == list(map(logprobs_of, alone))


def test_a_placeholder_that_a_user_types_is_text(llm):
    typed = llm.tokenizer.display_text(llm.layout.model.vision.placeholder)
    plain, forged = (llm.chat(asking(noise(), question=each), PARAMS)[0] for each in ("", typed))
    placeholder = llm.layout.model.vision.placeholder
    assert plain.prompt_token_ids.count(placeholder) == forged.prompt_token_ids.count(placeholder)


def test_images_that_cannot_fit_or_would_be_cut_are_refused(llm):
    with pytest.raises(RequestError, match="tokens of images alone"):
        llm.chat(asking(*[noise()] * 40), PARAMS)
    with pytest.raises(RequestError, match="101 images"):
        llm.chat(asking(*[noise()] * 101), PARAMS)
    with pytest.raises(RequestError, match="cannot cut a prompt that has images"):
        llm.chat(asking(noise()), ck.greedy(1, truncate_prompt_tokens=12))


def test_with_no_images_allowed_the_tower_is_not_loaded(gemma3):
    with ck.small_llm(gemma3, max_images=0) as llm:
        assert not [name for name in llm.layout.model.tensors if "vision" in name]
        with pytest.raises(RequestError, match="reads only text"):
            llm.chat(asking(noise()), PARAMS)


@pytest.mark.slow
@pytest.mark.optimized
def test_trained_weights_give_the_greedy_tokens_of_transformers(tmp_path):
    """The longest edge is two tiles and not four, which saves minutes."""
    folder = ck.edited_copy(
        ck.download(pictures.SMOL_VLM),
        tmp_path,
        "preprocessor_config.json",
        size={"longest_edge": 1024},
    )
    wide, tall = noise(700, 200), noise(100, 300, seed=1)
    with ck.small_llm(folder, max_cache_length=1024, max_batch_tokens=128) as llm:
        assert_matches(llm, folder, asking(wide), count=16)
        assert_matches(llm, folder, asking(wide, tall, question="How do they differ?"), count=16)
    ck.oracle.cache_clear()
