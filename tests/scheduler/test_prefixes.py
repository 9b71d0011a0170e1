"""Prefixes in window layers and in the host's memory, over the toy device."""

import pytest

from jetllama.scheduler.costs import Costs
from jetllama.scheduler.page_pool import PagePool
from jetllama.step import RestorePage
from tests.scheduler.toy import Toy, solo


def cached_tokens(toy, prompt, **options):
    request = toy.submit(prompt, 2, **options)
    toy.finish()
    assert toy.tokens(request) == solo(request)
    return toy.prefills[request].cached_tokens


def test_the_lowest_blank_page_is_taken_first():
    pool = PagePool(8)
    assert [pool.take().page for _ in range(5)] == [0, 1, 2, 3, 4]
    for page in (1, 3, 2):
        pool.release(page)
    assert [pool.take().page for _ in range(4)] == [1, 2, 3, 5]


def test_a_long_prompt_does_not_sweep_away_the_windows_of_other_conversations():
    toy = Toy({None: 200, 6: 16}, batch_size=1, budget=8, longest=400)
    assert cached_tokens(toy, [1] * 41) == 0
    assert cached_tokens(toy, [2] * 399) == 0
    assert cached_tokens(toy, [1] * 41 + [3] * 5) == 40


def test_a_window_is_kept_where_two_prompts_have_branched():
    toy = Toy({None: 200, 6: 16}, batch_size=1, budget=8, longest=400)
    hits = [cached_tokens(toy, [1] * 40 + [own] * 100) for own in (2, 3, 4, 5)]
    assert hits == [0, 0, 40, 40]


@pytest.mark.parametrize("pages", [8, {None: 8, 6: 5}, {6: 5}], ids=str)
def test_conversations_of_four_times_the_cache_all_come_back(pages):
    toy = Toy(pages, batch_size=1, budget=8, host_pages=48)
    assert [cached_tokens(toy, [own] * 25) for own in range(1, 7)] == [0] * 6
    assert [cached_tokens(toy, [own] * 25 + [9] * 3) for own in range(1, 7)] == [24] * 6
    assert toy.scheduler.counts["pages_restored"] > 0


@pytest.mark.parametrize("other", [{"tenant": "b"}, {"cache_salt": "b"}, {"adapter": "b"}], ids=str)
def test_the_hosts_pages_go_only_to_the_same_tenant_salt_and_adapter(other):
    toy = Toy(8, batch_size=1, budget=8, host_pages=48)
    cached_tokens(toy, [1] * 25), cached_tokens(toy, [2] * 30)
    assert cached_tokens(toy, [1] * 25, **other) == 0
    assert cached_tokens(toy, [1] * 25) == 24


@pytest.mark.parametrize(("attention", "expected"), [(0, 0), (0.1, 24)])
def test_a_prefix_comes_back_only_if_computing_it_would_cost_more(attention, expected):
    toy = Toy(8, batch_size=1, budget=8, host_pages=48, costs=Costs(attention, restore=5))
    cached_tokens(toy, [1] * 25), cached_tokens(toy, [2] * 30)
    assert cached_tokens(toy, [1] * 25) == expected


def test_a_long_prefix_comes_back_over_several_steps_while_others_decode():
    toy = Toy(40, batch_size=2, budget=32, host_pages=200, longest=160)
    cached_tokens(toy, [1] * 97), cached_tokens(toy, [2] * 158)
    toy.submit([3], 40, logit_bias={9: 1})
    assert cached_tokens(toy, [1] * 97) == 96
    restores = [
        (count, len(step.spans) > 0)
        for step in toy.runner.steps
        if (count := sum(isinstance(each, RestorePage) for each in step.preparations))
    ]
    assert restores == [(3, True)] * 8
