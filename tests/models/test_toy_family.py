"""A family that exists only in this file: Llama with biases, and a norm after its attention."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from flax import struct
from safetensors.torch import save_file

from jetllama.models.attention import Attention
from jetllama.models.config import Family
from jetllama.models.decoder import Decoder
from jetllama.models.families import FAMILIES
from jetllama.models.families.llama import LLAMA
from jetllama.models.layers import FeedForward, Head, RMSNorm
from jetllama.models.tensors import Axis
from jetllama.models.weights import Projection
from tests import checkpoints as ck
from tests.converting import convert

IDS = ck.random_ids(40)


class ToyLayer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Attention
    extra_norm: RMSNorm
    mlp_norm: RMSNorm
    mlp: FeedForward

    def __call__(self, ops, x, rotation, pages, batch):
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += self.extra_norm(ops, attended)
        return x + self.mlp(ops, self.mlp_norm(ops, x), batch.live), pages


def build_layer(epsilon, weights):
    query = Projection("query", "self_attn.q_proj", Axis.HEADS)
    key = Projection("key", "self_attn.k_proj", Axis.KV_HEADS)
    value = Projection("value", "self_attn.v_proj", Axis.KV_HEADS)
    output = Projection("output", "self_attn.o_proj", Axis.EMBED)
    gate = Projection("gate", "mlp.gate_proj", Axis.MLP)
    up = Projection("up", "mlp.up_proj", Axis.MLP)
    down = Projection("down", "mlp.down_proj", Axis.EMBED)
    return ToyLayer(
        weights.rms_norm("attention_norm", "input_layernorm", epsilon),
        Attention(
            weights.linear(query, key, value, bias=True),
            weights.linear(output, inputs=Axis.HEADS, bias=True),
        ),
        weights.rms_norm("extra_norm", "self_attn.extra_norm", epsilon),
        weights.rms_norm("mlp_norm", "post_attention_layernorm", epsilon),
        FeedForward(weights.linear(gate, up), weights.linear(down, inputs=Axis.MLP)),
    )


def build(config, weights):
    layers = [weights.for_layer(index, "model.layers") for index in range(config.layers)]
    return Decoder(
        weights.embedding("embedding", "model.embed_tokens"),
        tuple(build_layer(config.norm_epsilon, layer) for layer in layers),
        Head(
            weights.rms_norm("final_norm", "model.norm", config.norm_epsilon),
            weights.linear(Projection("head", "lm_head", Axis.VOCAB)),
        ),
        config.rope,
        config.head_dim,
    )


def parse_config(raw):
    return replace(LLAMA.parse_config(raw), family=TOY, settings=None)


TOY = Family("toy", parse_config, build)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, TOY.name, TOY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ck.write_tiny(tmp_path_factory.mktemp("toy"), attention_bias=True)


@pytest.fixture(scope="module")
def oracle(folder):
    """The toy family's logits from `transformers`. Its weights are saved in `folder`."""
    model = ck.oracle(folder)
    for layer in model.model.layers:
        norm = layer.self_attn.extra_norm = torch.nn.RMSNorm(128, model.config.rms_norm_eps)
        norm.weight.data.uniform_(0.5, 1.5)
        layer.self_attn.o_proj.register_forward_hook(lambda _, __, out, norm=norm: norm(out))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": TOY.name}))
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize(
    "flags", [{}, {"tensor_parallel": 4}, {"tensor_parallel": 2, "portable_kernels": True}], ids=str
)
def test_it_loads_and_shards(folder, oracle, flags):
    assert np.abs(ck.our_logits(folder, IDS, **flags) - oracle).max() < 1e-3


def test_it_quantizes_and_converts(folder, oracle, tmp_path):
    flags = {"quantize_type": "int8_blockwise"}
    at_load = ck.our_logits(folder, IDS, tensor_parallel=2, **flags)
    assert 0 < ck.mean_kl(oracle, at_load) < 2e-3
    stored = convert(folder, tmp_path, **flags)
    np.testing.assert_array_equal(ck.our_logits(stored, IDS, tensor_parallel=2), at_load)


def test_it_is_served(folder, oracle):
    prompts = [IDS[:length] for length in (3, 17, 40)]
    with ck.small_llm(folder) as llm:
        results = llm.generate(prompts, ck.greedy(8))
    for prompt, result in zip(prompts, results):
        assert result.token_ids == ck.oracle_choices(folder, prompt, result.token_ids)
