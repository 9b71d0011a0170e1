"""Priority and cache salt, through the real loop over the toy device."""

import pytest

from jetllama import RequestError, SamplingParams
from jetllama.scheduler.waiting import OLDEST_GETS_ONE_IN
from tests.scheduler.toy import PAGE, Toy, solo


def test_lower_priority_goes_first_and_ties_go_by_arrival():
    toy = Toy(pages=16, batch_size=1, budget=8)
    late, first, second = (toy.submit([5, 6], 3, priority=priority) for priority in (7, -1, -1))
    toy.finish()
    assert (
        toy.states[first].started_at < toy.states[second].started_at < toy.states[late].started_at
    )


def test_a_stream_of_urgent_requests_starves_nobody():
    toy = Toy(pages=16, batch_size=1, budget=8)
    patient = [toy.submit([5, 6], 2, priority=9) for _ in range(3)]
    urgent = []
    while toy.states[patient[-1]].started_at is None:
        assert len(urgent) < 100
        if len(toy.scheduler.waiting) < 6:
            urgent.append(toy.submit([5, 6], 2))
        toy.step()
    overtook = [each for each in urgent if toy.states[each].started_at is not None]
    assert len(overtook) == len(patient) * (OLDEST_GETS_ONE_IN - 1)


@pytest.mark.parametrize("beams", [1, 2])
def test_only_the_same_salt_finds_a_prefix(beams):
    toy = Toy(pages=64, batch_size=2, budget=16)
    prompt = [7] * (2 * PAGE + 1)
    found = []
    for salt in ("a", "b", None, "a", None, "b"):
        request = toy.submit(prompt, 6, cache_salt=salt, num_beams=beams)
        toy.finish()
        found.append(toy.states[request].cached_tokens)
        assert beams > 1 or toy.tokens(request) == solo(request)
    assert found == [0] * 3 + [2 * PAGE] * 3


def test_a_beams_pages_keep_the_salt_of_a_prompt_shorter_than_a_page():
    toy = Toy(pages=64, batch_size=2, budget=16)
    search = toy.submit([7, 7], 10, cache_salt="a", num_beams=2, ignore_eos=True)
    toy.finish()
    prompt = [7, 7, *toy.tokens(search)][: PAGE + 1]
    stranger, owner = toy.submit(prompt, 1), toy.submit(prompt, 1, cache_salt="a")
    toy.finish()
    assert (toy.states[stranger].cached_tokens, toy.states[owner].cached_tokens) == (0, PAGE)


@pytest.mark.parametrize("salt", ["", "x" * 1025, 5])
def test_a_bad_salt_is_refused(salt):
    with pytest.raises(RequestError, match="`cache_salt`"):
        SamplingParams(cache_salt=salt)
