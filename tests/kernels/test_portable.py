from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function
from transformers.models.gemma2.modeling_gemma2 import apply_rotary_pos_emb, eager_attention_forward

from jetllama.analysis.check import reference
from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.batch import Pages
from jetllama.kernels.portable import attention
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.portable.blockwise import BlockwiseWeight
from jetllama.kernels.portable.pages import PORTABLE_LAYOUT, PageContents
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels import cases

F32, BF16, F16 = map(np.dtype, ("float32", "bfloat16", "float16"))


def torch_attention(case):
    """The new tokens' results by `transformers`: its RoPE, its masks and Gemma 2's attention."""
    layer = SimpleNamespace(
        head_dim=case.head_dim, num_key_value_groups=case.heads // case.kv_heads, training=False
    )
    sees = sliding_window_causal_mask_function(case.window) if case.window else causal_mask_function
    frequencies = torch.tensor(10_000 ** -(np.arange(0, case.head_dim, 2) / case.head_dim)).float()
    results = []
    for qkv, before, added in zip(case.inputs(), case.before, case.added):
        if not added:
            continue
        heads = torch.tensor(qkv).transpose(0, 1)[None]
        q, k, v = heads.split([case.heads, case.kv_heads, case.kv_heads], 1)
        positions = torch.arange(len(qkv))
        angles = (positions[:, None] * frequencies).repeat(1, 2)[None]
        q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
        mask = torch.where(sees(0, 0, positions[:, None], positions), 0, -torch.inf)
        out, _ = eager_attention_forward(layer, q, k, v, mask[None, None], softcap=case.softcap)
        results.append(out[0, before:].numpy())
    return np.concatenate(results)


@pytest.mark.slow
@settings(max_examples=12)
@given(cases.ragged())
@example(cases.WINDOWED)
@example(cases.CAPPED)
def test_paged_attention_is_the_attention_of_transformers(case):
    case = replace(case, int8=False)
    error = cases.relative_error(case.run(PortableBackend(case.dtype)), torch_attention(case))
    assert error < case.tolerance


def test_int8_pages_cost_about_one_percent():
    case = cases.Ragged([40, 0], [1, 50], 4, 2, 64, F32, True, 0)
    error = cases.relative_error(case.run(PortableBackend(case.dtype)), torch_attention(case))
    assert 1e-3 < error < 1.5e-2


@pytest.mark.parametrize("softcap", [0.5, 4.0, 50.0])
def test_the_inputs_are_large_enough_for_a_softcap_to_matter(softcap):
    capped = replace(cases.CAPPED, softcap=softcap)
    uncapped = replace(capped, softcap=None)
    uncapped.inputs = capped.inputs
    effect = cases.relative_error(torch_attention(uncapped), torch_attention(capped))
    assert effect > 2 * cases.tolerance(BF16)


def pages_read(case, monkeypatch):
    """The ids of each read of the cache, in the case's tested step."""
    read, reads = PORTABLE_LAYOUT.read, []

    def recording_read(pages, ids, head_dim):
        jax.debug.callback(reads.append, ids)
        return read(pages, ids, head_dim)

    monkeypatch.setattr(PORTABLE_LAYOUT, "read", recording_read)
    backend = PortableBackend(F32)
    pages, (_, (qkv, rotation, batch)) = case.steps(backend)
    jax.jit(partial(backend.attend, window=case.window))(qkv, rotation, pages, batch)
    jax.effects_barrier()
    return batch, [np.asarray(ids) for ids in reads]


def test_pages_before_the_window_are_not_read_and_cost_no_work(monkeypatch):
    case = cases.Ragged([1000, 300, 700], [1, 1, 9], 1, 1, 2, F32, False, 0, window=40)
    batch, reads = pages_read(case, monkeypatch)
    assert cases.NO_SUCH_PAGE in batch.table
    assert not any(cases.NO_SUCH_PAGE in ids for ids in reads)
    assert len(reads) == 2, "one for the single tokens, side by side, and one for the run"


def test_short_sequences_do_not_loop_as_long_as_the_longest(monkeypatch):
    case = cases.Ragged([4095] + [127] * 7, [1] * 8, 1, 1, 2, F32, False, 0)
    _, reads = pages_read(case, monkeypatch)
    needed = (4096 + 7 * 128) // 16
    assert needed <= sum(ids.size for ids in reads) < 1.5 * needed


def test_a_sequence_that_holds_nan_gives_nan_and_spoils_no_other():
    case = cases.Ragged([200, 300, 20], [1, 1, 1], 2, 1, 16, F32, False, 0)
    expected, inputs = torch_attention(case), case.inputs()
    inputs[1][150, -1] = np.nan  # One token's value, so that the scores stay finite.
    case.inputs = lambda: inputs
    ours = case.run(PortableBackend(F32))
    assert np.isnan(ours[1]).all()
    assert cases.relative_error(ours[::2], expected[::2]) < case.tolerance


@pytest.mark.parametrize("page_size", [24, 256])
def test_pages_may_have_any_size_and_hold_real_floats(page_size):
    class OtherPages(PortableBackend):
        def page_size(self, sequences, length):
            return page_size

        def page_shapes(self, *arguments):
            shape = super().page_shapes(*arguments).values.shape
            return Pages(jax.ShapeDtypeStruct(shape, self.dtype), None)

    case = cases.Ragged([600, 290, 3], [1, 20, 1], 4, 2, 16, BF16, False, 0, window=280)
    assert cases.relative_error(case.run(OtherPages(BF16)), torch_attention(case)) < case.tolerance


class SideBySideLayout:
    """Values are [pages, K, page_size, 2 * padded D], as on a TPU."""

    def page_size(self, pages):
        return pages.values.shape[2]

    def read(self, pages, ids, head_dim):
        keys, values = (half[..., :head_dim] for half in jnp.split(pages.values[ids], 2, axis=-1))
        scales = pages.scales[ids]
        return PageContents(keys, values, scales[..., 0, :], scales[..., 1, :])


def test_attention_reads_the_pages_of_another_layout(monkeypatch):
    attend = attention.attend

    def attend_side_by_side(q, pages, *rest, **options):
        padded = jnp.pad(pages.values, [(0, 0)] * 4 + [(0, 3)], constant_values=99)
        values = jnp.concatenate([padded[:, :, 0], padded[:, :, 1]], axis=-1)
        return attend(q, Pages(values, pages.scales), *rest, layout=SideBySideLayout(), **options)

    case = cases.Ragged([140, 30], [1, 20], 4, 2, 16, F32, True, 0)
    expected = case.run(PortableBackend(F32))
    monkeypatch.setattr(attention, "attend", attend_side_by_side)
    assert cases.relative_error(case.run(PortableBackend(F32)), expected) < cases.tolerance(F32)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("scheme", [name for name, each in STORED_SCHEMES.items() if each.block])
def test_a_packed_blockwise_weight_multiplies_and_looks_up(scheme, dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 1111)).astype(dtype)  # 35 blocks, which are padded to 36.
    weight = quantize(0.02 * rng.standard_normal((40, 1111), F32), STORED_SCHEMES[scheme])
    plain, backend = reference.dequantize(weight), PortableBackend(dtype)
    packed = backend.pack_embedding(weight, tied=True)
    product = jax.jit(backend.matmul)(x, packed)
    assert cases.relative_error(product, x.astype(F32) @ plain.T) < cases.tolerance(dtype)
    if scheme != "mxfp4":  # That one is not packed.
        as_on_a_gpu = jax.jit(BlockwiseWeight.dequantize_in_16_bits)(packed)
        assert cases.relative_error(as_on_a_gpu[:, :1111], plain) < cases.tolerance(dtype)
    ids = np.array([39, 0, 7])
    rows = jax.jit(backend.lookup)(packed, ids)
    assert cases.relative_error(rows, plain[ids]) < cases.tolerance(dtype)


def test_an_expert_may_have_more_rows_than_a_tile():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((700, 8), F32), rng.standard_normal((3, 5, 8), F32)
    experts = rng.choice([NO_EXPERT, 0, 2], len(x), p=[0.1, 0.1, 0.8])
    expected = np.einsum("ti,toi->to", x, weights[experts]) * (experts != NO_EXPERT)[:, None]
    backend = PortableBackend(F32)
    packed = backend.pack_experts(weights.reshape(15, 8), 3)
    ours = jax.jit(backend.grouped_matmul)(x, packed, experts)
    assert cases.relative_error(ours, expected) < cases.tolerance(F32)
