from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function
from transformers.models.gemma2.modeling_gemma2 import apply_rotary_pos_emb, eager_attention_forward

from jetllama.kernels.portable import attention as portable_attention
from jetllama.kernels.portable.backend import PortableBackend
from tests.kernels import cases

F32 = np.dtype("float32")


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
    assert effect > 2 * cases.tolerance(np.dtype("bfloat16"))


def test_pages_before_the_window_are_not_read_and_cost_no_work(monkeypatch):
    read, blocks = portable_attention._read, []

    def recording_read(pages, ids, *rest):
        jax.debug.callback(blocks.append, ids)
        return read(pages, ids, *rest)

    monkeypatch.setattr(portable_attention, "_read", recording_read)
    backend = PortableBackend(F32)
    case = cases.Ragged([1000, 300, 700], [1, 1, 9], 1, 1, 2, F32, False, 0, window=40)
    pages, (_, (qkv, rotation, batch)) = case.steps(backend)
    jax.jit(partial(backend.attend, window=case.window))(qkv, rotation, pages, batch)
    jax.effects_barrier()
    assert cases.NO_SUCH_PAGE in batch.table
    assert not any(cases.NO_SUCH_PAGE in np.asarray(ids) for ids in blocks)
    assert len(blocks) == 2, "one for the single tokens, side by side, and one for the run"
