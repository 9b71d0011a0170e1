"""A long prompt beside other work, over the toy device."""

import pytest

from jetllama.scheduler.costs import Costs
from tests.scheduler.toy import REGEX, Toy, solo


def text(length, seed):
    return [1 + (seed + at * at) % 200 for at in range(length)]


def roomy(budget=32, **options):
    return Toy(pages=800, batch_size=4, budget=budget, longest=600, **options)


def steps_until_answered(toy, request):
    before = len(toy.runner.steps)
    while not toy.finished(request):
        toy.step()
    return len(toy.runner.steps) - before


@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_request_passes_long_prompts_and_hardly_delays_them(long_prompts):
    alone = roomy()
    usual = steps_until_answered(alone, alone.submit(text(500, 0), 1))
    toy = roomy()
    first, *_ = (toy.submit(text(500, seed), 1) for seed in range(long_prompts))
    toy.step(), toy.step()
    short = toy.submit([9] * 5, 1)
    assert steps_until_answered(toy, short) == 2  # Its own, and the one launched before it is read.
    steps_until_answered(toy, first)
    assert len(toy.runner.steps) <= usual + 1
    assert [toy.tokens(each) for each in (first, short)] == [solo(first), solo(short)]


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones():
    toy = roomy()
    long = toy.submit(text(480, 0), 1)
    for seed in range(1, 200):
        toy.submit(text(30, seed), 1)
    assert 25 < steps_until_answered(toy, long) <= 480 // 16 + 1


def test_each_tenants_oldest_prompt_advances():
    toy = roomy()
    for seed in range(3):
        toy.submit(text(300, seed), 1, tenant="a")
    toy.step()
    toy.submit(text(500, 9), 1, tenant="b")
    assert sorted(len(span.tokens) for span in toy.step().spans) == [8, 24]


def test_an_urgent_prompt_passes_shorter_ones():
    toy = roomy()
    toy.submit(text(300, 0), 1), toy.submit(text(100, 1), 1)
    toy.step()
    urgent = toy.submit(text(500, 2), 1, priority=-1)
    assert toy.step().spans[0].tokens == urgent.prompt[:16]


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    toy = roomy()
    requests = [toy.submit([*text(200, 0), last], 2) for last in (1, 2, 3)]
    short = toy.submit([9] * 5, 1)
    assert steps_until_answered(toy, short) == 2
    toy.finish()
    assert [toy.prefills[each].cached_tokens for each in requests] == [0, 200, 200]
    assert [toy.tokens(each) for each in requests] == list(map(solo, requests))


def test_a_cached_prefix_does_not_wait_for_prompts_that_compute_it_again():
    toy = roomy()
    toy.submit(text(201, 0), 1)
    toy.finish()
    toy.submit([*text(200, 0), 7], 1, prompt_logprobs=0)
    assert steps_until_answered(toy, toy.submit([*text(200, 0), 8], 5)) == 5 + 1


def test_answers_that_skip_a_cached_prompt_still_come_after_its_logprobs():
    toy = roomy()
    toy.submit(text(201, 0), 1)
    toy.finish()
    request = toy.submit(text(201, 0), 3, n=3, prompt_logprobs=0)
    while request not in toy.prefills:
        toy.step()
    assert len(toy.prefills[request].prompt_logprobs) == 200
    toy.finish()
    assert [toy.tokens(request, answer) for answer in range(3)] == [solo(request)] * 3


def test_those_who_wait_for_a_cancelled_prompt_go_on_from_where_it_was():
    toy = roomy()
    leader, follower = (toy.submit([*text(200, 0), last], 2) for last in (1, 2))
    toy.step(), toy.step()
    toy.loop.cancel(leader)
    toy.finish()
    assert toy.prefills[follower].cached_tokens == 64
    assert toy.tokens(follower) == solo(follower)


def test_no_more_than_one_step_of_a_cancelled_prompt_is_left_to_wait_for():
    toy = roomy()
    request = toy.submit(text(500, 0), 1)
    for _ in range(8):
        toy.step()
        assert toy.runner.unread == 1
    toy.loop.cancel(request)
    toy.step()
    assert (len(toy.runner.steps), toy.runner.unread) == (8, 0)


@pytest.mark.parametrize("decoding", [False, True])
def test_chunks_shrink_as_attention_grows_if_others_decode(decoding):
    toy = roomy(costs=Costs(attention=1 / 50))
    if decoding:
        stream = toy.submit([1, 3], 500, logit_bias={9: 1})
        toy.step()
    request = toy.submit(text(500, 0), 1)
    steps = steps_until_answered(toy, request)
    costs = [
        len(span.tokens) * (1 + (span.length - len(span.tokens)) / 50)
        for step in toy.runner.steps
        for span in step.spans
    ]
    if decoding:
        assert max(costs) < 2.5 * 32 and len(toy.tokens(stream)) == steps
    else:
        assert steps == 16


@pytest.mark.parametrize("options", [{"regex": REGEX}, {"min_tokens": 16}], ids=str)
def test_a_mask_waits_for_the_last_step_and_the_forward_pass_does_not(options):
    toy = roomy()
    toy.submit([1, 3], 16, **options)
    toy.finish()
    _, *later = toy.runner.launches
    assert len(later) == 2 * 15
    for (forward, unread), (sample, unread_at_sample) in zip(later[::2], later[1::2]):
        assert forward.spans and not forward.rows and unread == 1
        assert sample.masks and not sample.spans and unread_at_sample == 0
