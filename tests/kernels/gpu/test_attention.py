"""GPU attention and the cache write, in Mosaic GPU's interpreter, against the portable backend."""

from array import array
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.gpu import attention, attention_plan, cache_write
from jetllama.kernels.gpu.backend import GpuBackend
from jetllama.kernels.portable import operations
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.quantization.vectors import quantize_vectors
from jetllama.step import Span
from tests.kernels import cases

BF16, F16 = np.dtype(jnp.bfloat16), np.dtype("float16")
PAGE_SIZE = attention.PAGE_SIZE


@pytest.fixture
def small_gpu(monkeypatch):
    """Few blocks and short splits, so that cases which are quick to interpret are split."""
    monkeypatch.setattr(attention_plan, "RESIDENT_BLOCKS", 12)
    monkeypatch.setattr(attention_plan, "MIN_SPLIT_PAGES", 1)


@partial(jax.jit, static_argnames="kv_heads")
def rotate(qkv, rotation, kv_heads):
    q, k, v = operations.split_and_rotate(qkv, rotation, kv_heads)
    return q, jnp.stack([k, v], axis=2)


def write_with_numpy(kv, pages, batch):
    pages = jax.tree.map(np.array, pages)
    new = Pages(kv, None) if pages.scales is None else Pages(*jax.jit(quantize_vectors)(kv))
    for start, end, length, table in zip(
        batch.starts, batch.starts[1:], batch.lengths, batch.table
    ):
        positions = np.arange(length - (end - start), length)
        for stored, rows in zip(jax.tree.leaves(pages), jax.tree.leaves(new)):
            stored[table[positions // PAGE_SIZE], :, :, positions % PAGE_SIZE] = np.asarray(rows)[
                start:end
            ]
    return pages


def last_step(case):
    """(q, kv, pages, batch) of the tested step. NumPy writes the earlier tokens, for speed."""
    pages, steps = case.steps(GpuBackend(case.dtype))
    (_, earlier_kv), (q, kv) = (rotate(qkv, rotation, case.kv_heads) for qkv, rotation, _ in steps)
    return q, kv, write_with_numpy(earlier_kv, pages, steps[0][2]), steps[1][2]


def assert_matches_portable(case, interpret):
    q, kv, pages, batch = last_step(case)
    attend = partial(
        attention.attend, window=case.window, softcap=case.softcap, interpret=interpret
    )
    out = np.asarray(jax.jit(attend)(q, write_with_numpy(kv, pages, batch), batch), np.float32)
    expected = case.run(PortableBackend(case.dtype))
    assert not out[len(expected) :].any(), "padding rows must come out as zeros"
    # Token by token, since a long sequence's results are small beside a short one's.
    for actual_token, expected_token in zip(out, expected):
        assert cases.relative_error(actual_token, expected_token) < case.tolerance


def ragged():
    return cases.ragged(edges=(0, 1, 63, 64, 65, 300), head_dims=(64, 128, 256), dtypes=(BF16, F16))


@pytest.mark.slow
@settings(max_examples=3)
@given(ragged())
def test_attention_matches_portable(interpret, small_gpu, case):
    assert_matches_portable(case, interpret)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        cases.Ragged([700, 0, 5], [1, 0, 2], 10, 2, 128, BF16, False, 0),
        cases.Ragged([630], [11], 7, 1, 64, F16, True, 0, softcap=2.0),
        cases.Ragged([500, 166], [9, 1], 6, 1, 256, BF16, True, 0, window=250),
        cases.Ragged([120], [20], 1, 1, 64, F16, False, 0, window=3, softcap=50.0),
        cases.Ragged([200], [2], 64, 1, 64, BF16, False, 0, window=130),
    ],
    ids=[
        "a long sequence among short ones",
        "two split tiles with a cap",
        "int8 heads of 256 in a window",
        "rows that see nothing of a split",
        "one token to a tile",
    ],
)
def test_split_sequences_match_portable(interpret, small_gpu, case):
    batch = last_step(case)[-1]
    assert plan_of(batch, case.kv_heads, case.heads // case.kv_heads, case.window).merges[0] >= 0
    assert_matches_portable(case, interpret)


@pytest.mark.slow
def test_a_short_table_needs_no_merge(interpret):
    case = cases.Ragged([166, 167, 3], [1, 30, 2], 3, 1, 128, BF16, False, 0, window=40)
    assert not len(plan_of(last_step(case)[-1], 1, 3, case.window).merges)
    assert_matches_portable(case, interpret)


@pytest.mark.slow
@settings(max_examples=4)
@given(ragged())
def test_the_write_changes_only_its_own_slots(interpret, case):
    _, kv, pages, batch = last_step(case)
    written = jax.jit(partial(cache_write.write, interpret=interpret))(kv, pages, batch)
    expected = write_with_numpy(kv, pages, batch)
    for actual, wanted in zip(jax.tree.leaves(written), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(actual, np.float32), wanted.astype(np.float32))


def plan_of(batch, kv_heads, group, window=None):
    plan = partial(attention_plan.plan_work, kv_heads=kv_heads, group=group, window=window)
    return jax.device_get(jax.jit(plan)(batch))


def batch_of(before, added, size, sequences):
    spans = [Span([0] * new, old + new, [array("i")]) for old, new in zip(before, added)]
    return Batch.pack(spans, size, sequences, 131072 // PAGE_SIZE)


@pytest.mark.parametrize(("kv_heads", "group", "window"), [(8, 4, None), (1, 7, 4096)])
def test_a_plan_covers_every_page_once_within_its_buffers(kv_heads, group, window):
    size, sequences = 64, 4
    plan = jax.jit(partial(attention_plan.plan_work, kv_heads=kv_heads, group=group, window=window))

    @given(st.lists(st.tuples(st.integers(0, 131000), st.integers(0, 16)), max_size=sequences))
    def check(spans):
        before, added = [old for old, _ in spans], [new for _, new in spans]
        items, merges, max_partials = jax.device_get(plan(batch_of(before, added, size, sequences)))
        pages_by_token, partials = {}, []
        for item in map(attention_plan.WorkItems._make, zip(*items)):
            for offset in range(item.token_count):
                pages = pages_by_token.setdefault(item.first_token + offset, [])
                pages += range(item.first_page, item.first_page + item.page_count)
                if item.split_count > 1:
                    partials.append(item.first_partial + offset)
        assert sorted(pages_by_token) == list(range(size))
        assert partials == list(range(len(partials))) and len(partials) <= max_partials
        split = (items.split_count > 1) & (items.token_count > 0)
        assert items.split_count[merges[merges >= 0]].sum() == split.sum()

        positions = [old + offset for old, new in spans for offset in range(new)]
        for token, position in enumerate(positions):
            pages, oldest = pages_by_token[token], max(0, position - window + 1) if window else 0
            assert pages == list(range(pages[0], pages[-1] + 1))
            assert pages[0] <= oldest // PAGE_SIZE and position // PAGE_SIZE <= pages[-1]
        assert not any(pages_by_token[token] for token in range(len(positions), size))

    check()


@pytest.mark.parametrize(
    ("before", "added"),
    [([8191], [1]), ([131000], [16]), ([131000] + [100] * 63, [1] * 64)],
    ids=["alone", "a full tile", "among short sequences"],
)
def test_a_long_sequence_uses_most_multiprocessors(before, added):
    items = plan_of(batch_of(before, added, sum(added), len(added)), kv_heads=8, group=4).items
    assert 8 * np.sum((items.sequence == 0) & (items.token_count > 0)) >= 128


def test_a_large_even_batch_is_not_split():
    plan = plan_of(batch_of([1024] * 64, [1] * 64, 64, 64), kv_heads=8, group=4)
    assert (plan.merges < 0).all()


def test_other_shapes_are_left_to_xla():
    assert attention.supports(256, 7, F16) and cache_write.supports(64, BF16)
    assert not attention.supports(128, 65, BF16)
    for head_dim, dtype in [(80, BF16), (128, np.dtype("float32"))]:
        assert not attention.supports(head_dim, 4, dtype)
        assert not cache_write.supports(head_dim, dtype)
