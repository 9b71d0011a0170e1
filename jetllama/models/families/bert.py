"""BERT and RoBERTa: encoders with learned positions, and a norm after each block's sum."""

from functools import partial
from typing import Any

import jax
import pydantic
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_activation, read_size
from jetllama.models.decoder import Decoder
from jetllama.models.layers import Head, LayerNorm, UngatedFeedForward
from jetllama.models.rope import NO_ROPE
from jetllama.models.tensors import Axis, SizedAxis, View
from jetllama.models.weights import Projection, Weights
from jetllama.pooling import Dense, Pooling


class BertSettings(Settings):
    activation: str = "gelu"
    type_vocab_size: pydantic.PositiveInt = 2
    unused_positions: pydantic.NonNegativeInt = 0  # Rows at the start of the position table.


class BertLayer(struct.PyTreeNode):
    attention: Attention
    after_attention_norm: LayerNorm
    mlp: UngatedFeedForward
    after_mlp_norm: LayerNorm

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, x, rotation, pages, batch)
        x = self.after_attention_norm(ops, attended, residual=x)
        return self.after_mlp_norm(ops, self.mlp(ops, x, batch.live), residual=x), pages


def _build_layer(config: ModelConfig, weights: Weights) -> BertLayer:
    linear = partial(weights.linear, bias=True)
    return BertLayer(
        Attention(
            qkv=linear(
                Projection("query", "attention.self.query", Axis.HEADS),
                Projection("key", "attention.self.key", Axis.KV_HEADS),
                Projection("value", "attention.self.value", Axis.KV_HEADS),
            ),
            output=linear(
                Projection("output", "attention.output.dense", Axis.EMBED), inputs=Axis.HEADS
            ),
            causal=False,
        ),
        weights.layer_norm(
            "after_attention_norm", "attention.output.LayerNorm", config.norm_epsilon
        ),
        UngatedFeedForward(
            linear(Projection("up", "intermediate.dense", Axis.MLP)),
            linear(Projection("down", "output.dense", Axis.EMBED), inputs=Axis.MLP),
            config.settings.activation,
        ),
        weights.layer_norm("after_mlp_norm", "output.LayerNorm", config.norm_epsilon),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    settings: BertSettings = config.settings
    embedding = weights.embedding("embedding", "embeddings.word_embeddings")
    used = View(settings.unused_positions + config.max_length, first=settings.unused_positions)
    types = SizedAxis(settings.type_vocab_size)
    return Decoder(
        embedding,
        tuple(
            _build_layer(config, weights.for_layer(index, "encoder.layer"))
            for index in range(config.layers)
        ),
        Head(None, embedding.transposed()),
        config.rope,
        config.head_dim,
        positions=weights.table(
            Projection("positions", "embeddings.position_embeddings", Axis.POSITIONS, used)
        ),
        token_types=weights.parameter(
            Projection("token_types", "embeddings.token_type_embeddings.weight", types),
            columns=Axis.EMBED,
        ),
        embedding_norm=weights.layer_norm(
            "embedding_norm", "embeddings.LayerNorm", config.norm_epsilon
        ),
    )


def _parse(raw: dict[str, Any], family: Family, unused_positions: int) -> ModelConfig:
    check_supported(
        raw, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False
    )
    embed, heads = read_size(raw, "hidden_size"), read_size(raw, "num_attention_heads")
    activation = parse_activation(raw, "hidden_act", default="gelu")
    return ModelConfig(
        family=family,
        settings=BertSettings.from_config(
            raw, activation=activation, unused_positions=unused_positions
        ),
        layers=read_size(raw, "num_hidden_layers"),
        embed=embed,
        mlp=read_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=embed // heads,
        vocab=read_size(raw, "vocab_size"),
        max_length=read_size(raw, "max_position_embeddings", default=512) - unused_positions,
        rope=NO_ROPE,
        norm_epsilon=float(raw.get("layer_norm_eps", 1e-12)),
        tied=True,
    )


def _parse_bert(raw: dict[str, Any]) -> ModelConfig:
    return _parse(raw, BERT, unused_positions=0)


def _parse_roberta(raw: dict[str, Any]) -> ModelConfig:
    """Its positions start after the number of its padding token."""
    family = XLM_ROBERTA if raw.get("model_type") == XLM_ROBERTA.name else ROBERTA
    return _parse(raw, family, unused_positions=raw.get("pad_token_id", 1) + 1)


def _classifier(raw: dict[str, Any], first: str, second: str) -> Pooling:
    hidden = Dense(label=first, outputs=read_size(raw, "hidden_size"), activation="tanh")
    return Pooling(task="score", mode="cls", dense=(hidden, Dense(label=second, outputs=1)))


BERT = Family(
    "bert",
    _parse_bert,
    _build,
    BertSettings,
    prefix_aliases=(("bert.", ""),),
    classifier=partial(_classifier, first="pooler.dense", second="classifier"),
)
ROBERTA, XLM_ROBERTA = (
    Family(
        name,
        _parse_roberta,
        _build,
        BertSettings,
        prefix_aliases=(("roberta.", ""),),
        classifier=partial(_classifier, first="classifier.dense", second="classifier.out_proj"),
    )
    for name in ("roberta", "xlm-roberta")
)
