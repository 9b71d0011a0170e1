import numpy as np
import pytest
import torch
from hypothesis import given, settings
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from jetllama.kernels.backend import Backend
from tests.kernels import cases


def torch_attention(case):
    results = []
    for x, before in zip(case.inputs(), case.before):
        q, k, v = (
            torch.tensor(x)
            .transpose(0, 1)[None]
            .split([case.heads, case.kv_heads, case.kv_heads], 1)
        )
        frequencies = 10_000 ** -(np.arange(0, case.head_dim, 2) / case.head_dim)
        angles = (torch.arange(len(x))[:, None] * torch.tensor(frequencies).float()).repeat(1, 2)[
            None
        ]
        q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        results.append(out[0].transpose(0, 1)[before:].numpy())
    return np.concatenate(results)


@pytest.mark.slow
@settings(max_examples=12)
@given(cases.ragged())
def test_paged_attention_is_plain_causal_attention(case):
    case.int8 = False
    assert (
        cases.relative_error(case.run(Backend(case.dtype)), torch_attention(case)) < case.tolerance
    )


def test_int8_pages_cost_about_one_percent():
    case = cases.Ragged([40, 0], [1, 50], 4, 2, 64, np.dtype("float32"), True, 0)
    assert (
        1e-3 < cases.relative_error(case.run(Backend(case.dtype)), torch_attention(case)) < 1.5e-2
    )
