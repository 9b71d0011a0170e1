"""Prompts with images, over the toy device."""

import pytest

from jetllama.cache_groups import CacheSizer, FullCache, WindowCache
from jetllama.step import EncodeTile
from tests.scheduler.toy import LONGEST, PAGE, TILE, Toy, solo


def submit_images(toy, images, before=1, after=(2,), max_tokens=1):
    prompt = [7] * (before + TILE * len(images)) + list(after)
    starts = range(before, len(prompt), TILE)
    return toy.submit(prompt, max_tokens, images=dict(zip(starts, images)))


def finish_and_check(toy, *requests):
    toy.finish()
    assert list(map(toy.tokens, requests)) == list(map(solo, requests))


def test_prompts_that_differ_only_in_an_image_share_only_what_is_before_it():
    toy = Toy(pages=64, batch_size=2, budget=16)
    first = submit_images(toy, [0, 1], before=3, max_tokens=8)
    toy.finish()
    second = submit_images(toy, [0, 2], before=3, max_tokens=8)
    finish_and_check(toy, first, second)
    assert solo(first) != solo(second)
    assert toy.prefills[second].cached_tokens == 2 * PAGE
    assert toy.scheduler.counts["tiles_encoded"] == 3


def test_a_tile_whose_slot_was_taken_is_encoded_again():
    toy = Toy(pages=64, batch_size=1, budget=8)
    requests = [submit_images(toy, [0, 1, 2], before, max_tokens=4) for before in (1, 2)]
    finish_and_check(toy, *requests)
    assert toy.scheduler.counts["tiles_encoded"] == 6


def test_an_answer_gets_a_token_between_one_tile_and_the_next():
    toy = Toy(pages=64, batch_size=2, budget=32)
    answer = toy.submit([9, 9], 20, logit_bias={9: 1})
    toy.step()
    finish_and_check(toy, answer, submit_images(toy, [0, 1, 2]))
    encoded = [
        [type(each) for each in step.preparations].count(EncodeTile) for step in toy.runner.steps
    ]
    assert max(encoded) == 1 and sum(encoded) == 3


def test_a_prompt_whose_cached_prefix_ends_inside_a_tile_can_wait_for_room():
    toy = Toy(pages=64, batch_size=4, budget=12)
    submit_images(toy, [0], after=())
    toy.finish()
    others = [submit_images(toy, [image], before=0, after=()) for image in (1, 2)]
    waits = submit_images(toy, [0], after=[2] * 9)
    finish_and_check(toy, waits, *others)
    assert toy.prefills[waits].cached_tokens == PAGE


def test_a_prompt_with_many_tiles_ends_while_other_tenants_flood_the_steps_with_theirs():
    toy = Toy(pages=200, batch_size=4, budget=4 + TILE)
    long = submit_images(toy, [0, 1, 2, 3])
    for _ in range(30):
        while toy.loop.unfinished < 8:
            number = len(toy.states)
            toy.submit([7] * TILE, 1, tenant=str(number % 3), images={0: 4}, cache_salt=str(number))
        toy.step()
    assert toy.tokens(long) == solo(long)


@pytest.mark.parametrize("before", range(9, 9 + PAGE))
def test_the_smallest_cache_has_room_for_a_tile_beside_a_window(before):
    sizer = CacheSizer((FullCache(), WindowCache(5)), PAGE, LONGEST, 8, tile_tokens=TILE)
    full, window = sizer.groups(sizer.least_budget, sequences=1)
    toy = Toy({None: full.pages, 5: window.pages}, batch_size=1, budget=8)
    finish_and_check(toy, submit_images(toy, [0, 1], before))


def test_a_tile_takes_no_page_that_is_set_aside_for_a_prefix_from_the_host():
    toy = Toy({9: 6, None: 16}, batch_size=3, budget=24, host_pages=30)
    submit_images(toy, [0], before=12)
    toy.finish()
    for token in range(20, 24):
        toy.submit([token] * 30, 1)
    toy.finish()
    decoding = toy.submit([8] * 3, 10, logit_bias={9: 1})
    for _ in range(5):
        toy.step()
    finish_and_check(toy, decoding, submit_images(toy, [1], before=12))
    assert toy.scheduler.counts["pages_restored"]
