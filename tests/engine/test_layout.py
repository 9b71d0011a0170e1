from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetllama import EngineConfig
from jetllama.engine.layout import Layout, bucket_for, fine_buckets
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.presets import find_preset

UP_TO_512 = [8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512]


def layout_for(backend, max_batch_tokens):
    config = EngineConfig(batch_size=256, max_batch_tokens=max_batch_tokens)
    layout = Layout.of(config, find_preset("llama-3", "8b"), None, jax.devices("cpu")[:1])
    return replace(layout, backend=backend(np.dtype("float32")))


def test_a_tpu_has_four_token_buckets_to_an_octave():
    layout = layout_for(TpuBackend, 2048)
    assert layout.token_buckets == [*UP_TO_512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048]
    assert bucket_for(layout.token_buckets, 257) == 320


def test_sampled_rows_keep_powers_of_two_on_a_tpu():
    assert layout_for(TpuBackend, 2048).row_buckets == [8, 16, 32, 64, 128, 256]


@pytest.mark.parametrize("backend", [PortableBackend, CpuBackend])
def test_other_backends_keep_powers_of_two(backend):
    assert layout_for(backend, 700).token_buckets == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 700]


def test_the_last_bucket_is_the_step_limit_in_whole_tiles():
    assert layout_for(TpuBackend, 700).token_buckets == [*UP_TO_512, 640, 704]


def test_a_layout_that_only_prefills_leaves_out_the_small_buckets():
    layout = replace(layout_for(TpuBackend, 384), min_token_bucket=64)
    assert layout.token_buckets == [64, 128, 192, 256, 320, 384]


@given(st.integers(257, 1 << 17), st.integers(0, 1 << 17))
def test_above_256_tokens_padding_is_under_a_fifth_of_the_step(tokens, spare):
    sizes = fine_buckets(8, tokens + spare)
    assert sizes == sorted(set(sizes))
    size = bucket_for(sizes, tokens)
    assert 0 <= size - tokens < size / 5
