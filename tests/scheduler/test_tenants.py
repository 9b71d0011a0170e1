"""Tenants share the batch evenly, and no pages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetllama.errors import OverloadedError
from tests.scheduler.toy import Toy, solo


def submit_long(toy, tenant, **options):
    return toy.submit([7, 8], 30, tenant=tenant, logit_bias={9: 1}, **options)


@pytest.mark.parametrize("budget", [4, 16])
def test_a_newcomer_gets_its_share_of_a_full_batch_whatever_the_floods_priority(budget):
    toy = Toy(pages=64, batch_size=4, budget=budget, max_queue=4)
    flood = [submit_long(toy, "flood", priority=-9) for _ in range(8)]
    with pytest.raises(OverloadedError):
        submit_long(toy, "flood")
    while len(toy.scheduler.running) < 4:
        toy.step()
    others = [submit_long(toy, "other") for _ in range(3)]
    for _ in range(16):
        toy.step()
    assert (
        sorted(job.request.tenant for job in toy.scheduler.running) == ["flood"] * 2 + ["other"] * 2
    )
    toy.finish()
    assert toy.scheduler.counts["preemptions"] == 2
    assert all(toy.tokens(request) == solo(request) for request in flood + others)


def test_with_one_slot_tenants_take_turns():
    toy = Toy(pages=64, batch_size=1, budget=16)
    requests = [submit_long(toy, tenant) for tenant in "aaabbb"]
    toy.finish()
    order = "".join(
        each.tenant for each in sorted(requests, key=lambda each: toy.states[each].started_at)
    )
    assert order in ("ababab", "bababa")


def test_prompts_that_fill_the_cache_leave_others_a_batch_between_them():
    toy = Toy(pages=8, batch_size=4, budget=32)
    requests = [toy.submit([n + 1] * 29, 2, tenant="a") for n in range(3)]
    requests += [toy.submit([7], 2, tenant="b") for _ in range(12)]
    toy.finish()
    order = "".join(
        each.tenant for each in sorted(requests, key=lambda each: toy.states[each].started_at)
    )
    assert order == "bbbba" * 3 and not toy.scheduler.counts["preemptions"]


arrivals = st.tuples(
    st.sampled_from("abc"), st.integers(1, 20), st.integers(1, 2), st.integers(0, 3)
)


@given(st.lists(arrivals, max_size=14), st.integers(8, 24), st.booleans())
def test_under_any_pressure_answers_are_right_and_only_ones_own_prefix_is_hit(work, pages, drafts):
    toy = Toy(pages=pages, batch_size=4, budget=8, drafts=2 * drafts)
    requests = []
    for tenant, length, answers, pause in work:
        requests.append(toy.submit(list(range(1, length + 1)), 12, tenant=tenant, n=answers))
        for _ in range(pause):
            toy.step()
    toy.finish()
    assert all(toy.tokens(request) == solo(request) for request in requests)
    firsts = {request.tenant: request for request in reversed(requests)}
    assert not any(toy.states[request].cached_tokens for request in firsts.values())
