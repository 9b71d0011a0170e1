"""A model's family and shape, and the tensors that it is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import pydantic

from jetllama.cache_groups import StateCache
from jetllama.errors import ConfigError
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Pages
from jetllama.models.attention import Attention, GatedDeltaNet, HeadShape
from jetllama.models.decoder import Decoder
from jetllama.models.pooler import Pooler
from jetllama.models.rope import Rope
from jetllama.models.tensors import AnyAxis, Axis, SizedAxis, Tensor
from jetllama.models.weights import ArrayProvider, Weights
from jetllama.pooling import Dense, Pooling
from jetllama.quantization.schemes import Format, Formats, Scheme
from jetllama.vision import Vision


class Settings(pydantic.BaseModel):
    """A family's options beyond the shape. Stored checkpoints hold these fields by name."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_config(cls, raw: dict[str, Any], **derived: Any) -> Self:
        """Reads the fields from config.json, where null counts as absent. `derived` ones win."""
        given = {name: raw[name] for name in cls.model_fields if raw.get(name) is not None}
        try:
            return cls(**given | derived)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(f"`{problem['loc'][0]}` in config.json: {problem['msg']}") from error

    def unused_labels(self) -> str | None:
        """A regex for labels that files may hold, and that a model with these settings does not need."""
        return None


def _score_last_token(_: dict[str, Any]) -> Pooling:
    return Pooling(task="score", mode="last", dense=(Dense(label="score", outputs=1, bias=False),))


@dataclass(frozen=True)
class Family:
    """A model architecture: how to read its config.json, and how to build its decoder.

    `build` alone declares the tensors. Depending on the `Weights` that it is given, it loads them,
    gives their shapes or lists them, so it must not inspect what `Weights` returns.
    """

    name: str  # The `model_type` in config.json.
    # Reads config.json with the family's defaults, and refuses unsupported settings.
    parse_config: Callable[[dict[str, Any]], "ModelConfig"] = field(repr=False)
    build: Callable[["ModelConfig", Weights], Decoder] = field(repr=False)
    settings_type: type[Settings] = field(default=Settings, repr=False)
    # Pairs of a label prefix that some files use, and the prefix that `build` declares for it.
    prefix_aliases: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # A regex for the labels of tensors that files may hold and the model does not need.
    ignored_labels: str | None = field(default=None, repr=False)
    # Reads config.json, for a checkpoint that has a classifier in place of the head.
    classifier: Callable[[dict[str, Any]], Pooling] = field(default=_score_last_token, repr=False)
    # Reads config.json and the image processor's settings, if the family reads images.
    parse_vision: Callable[[dict[str, Any], dict[str, Any]], Vision] | None = field(
        default=None, repr=False
    )
    # A regex for the labels of the tensors that only images need.
    vision_labels: str | None = field(default=None, repr=False)
    # The scheme that its publisher releases it in. Random weights of its shapes have that too.
    published_scheme: Scheme | None = field(default=None, repr=False)
    # Whether its activations pass 65,504, the largest float16.
    overflows_float16: bool = field(default=False, repr=False)
    # Whether its attention keys are large and differ by so little that bfloat16 merges them.
    loses_precision_in_bfloat16: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Placeholder:
    """Takes the place of an array in `ModelConfig.skeleton`, and names the tensors in it."""

    kind: Literal["vector", "matrix", "table", "experts"]  # The `ArrayProvider` method to call.
    tensors: tuple[Tensor, ...]


@dataclass
class _TensorRecorder:
    """The `ArrayProvider` that records the declared tensors, and loads nothing."""

    tensors: list[Tensor] = field(default_factory=list)

    def _record(self, placeholder: Placeholder) -> Any:
        self.tensors += placeholder.tensors
        return placeholder

    def vector(self, *tensors: Tensor) -> Any:
        return self._record(Placeholder("vector", tensors))

    def matrix(self, *tensors: Tensor) -> Any:
        return self._record(Placeholder("matrix", tensors))

    def table(self, tensor: Tensor) -> Any:
        return self._record(Placeholder("table", (tensor,)))

    def experts(self, each: Sequence[Sequence[Tensor]]) -> Any:
        return self._record(Placeholder("experts", tuple(chain.from_iterable(each))))

    def local_size(self, axis: AnyAxis) -> int:
        return 0

    def whole_experts(self) -> int | None:
        return None


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # The number of experts that each token is routed to.
    mlp: int  # The intermediate size of each expert.

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.count:
            raise ConfigError(f"the model chooses {self.chosen} of its {self.count} experts")


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    embed: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_length: int
    rope: Rope
    norm_epsilon: float = 1e-5
    tied: bool = False  # Whether the head shares the embedding's weights.
    _: KW_ONLY
    family: Family
    settings: Any = None  # An instance of `family.settings_type`, or None for its defaults.
    windows: tuple[int | None, ...] = ()  # Each layer's sliding window. Empty if no layer has one.
    experts: Experts | None = None
    pooling: Pooling | None = None  # Set if it embeds or scores texts, and generates none.
    vision: Vision | None = None  # Set if it reads images.

    def __post_init__(self) -> None:
        if self.settings is None:
            object.__setattr__(self, "settings", self.family.settings_type())
        if not any(self.windows):
            object.__setattr__(self, "windows", ())
        sizes = ("layers", "embed", "mlp", "heads", "kv_heads", "head_dim", "vocab", "max_length")
        for name in sizes:
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise ConfigError(f"the model's `{name}` is {size!r}, not a positive integer")
        if not 0 <= self.norm_epsilon < 1:
            raise ConfigError(
                f"the epsilon of the model's norms is {self.norm_epsilon}, not from 0 to 1"
            )
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ConfigError(
                f"{self.heads} heads of size {self.head_dim} over {self.kv_heads} KV heads cannot "
                "work: heads must be a multiple of KV heads, and their size even"
            )
        pairs = (self.head_dim if self.rope.turned is None else self.rope.turned) // 2
        if {len(self.rope.divisors), len(self.rope.long_divisors)} - {0, pairs}:
            raise ConfigError(f"the model's RoPE needs a factor for each of {pairs} frequencies")

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def head_shape(self, attention: Attention) -> HeadShape:
        return attention.shape or HeadShape(self.kv_heads, self.head_dim)

    def cache_shapes(
        self,
        layer: int,
        backend: Backend,
        count: int,
        page_size: int,
        *,
        int8: bool,
        devices: int = 1,
    ) -> Pages:
        """The shapes of `count` of a layer's pages, or of its states, on all devices together."""
        mixer = self.skeleton.layers[layer].attention
        if isinstance(mixer, GatedDeltaNet):
            return mixer.rule.shape.states(count, mixer.key_heads)
        kv_heads, head_dim = self.head_shape(mixer)
        return backend.page_shapes(count, max(kv_heads, devices), page_size, head_dim, int8)

    @property
    def is_encoder(self) -> bool:
        mixer = self.skeleton.layers[0].attention
        return isinstance(mixer, Attention) and not mixer.causal

    @property
    def runs_whole(self) -> bool:
        """Whether a text must go through the model in one step, with no cached prefix."""
        return self.pooling is not None and (self.is_encoder or self.pooling.mode != "last")

    @property
    def pooled_width(self) -> int:
        return self.pooling.dense[-1].outputs if self.pooling and self.pooling.dense else self.embed

    def check_generates(self, what: str) -> None:
        if self.pooling:
            raise ConfigError(
                f"{what} needs a model that generates text, and this one's task is to {self.pooling.task}"
            )

    @property
    def is_recurrent(self) -> bool:
        return StateCache() in self.skeleton.cache_specs

    def build(self, provider: ArrayProvider) -> Decoder:
        weights = Weights(provider)
        decoder = self.family.build(self, weights)
        if self.pooling is None:
            return decoder
        dense = weights.dense_layers(self.pooling.dense, self.norm_epsilon)
        return decoder.replace(pooler=Pooler(decoder.head.norm, dense, self.pooling.mode))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors by name, in the order that the family declares them."""
        recorder = _TensorRecorder()
        self.build(recorder)
        return {tensor.name: tensor for tensor in recorder.tensors}

    @cached_property
    def skeleton(self) -> Decoder:
        """The decoder with a `Placeholder` in place of each array."""
        return self.build(_TensorRecorder())

    def formats(self, scheme: Scheme | None) -> Formats:
        """Each tensor's format when jetllama itself quantizes the model to `scheme`."""
        return {name: Format(tensor.scheme(scheme)) for name, tensor in self.tensors.items()}

    def size(self, axis: AnyAxis) -> int:
        if isinstance(axis, SizedAxis):
            return axis.count * axis.width
        return {
            Axis.EMBED: self.embed,
            Axis.HEADS: self.heads * self.head_dim,
            Axis.KV_HEADS: self.kv_heads * self.head_dim,
            Axis.MLP: self.mlp,
            Axis.VOCAB: self.vocab,
            Axis.HEAD_DIM: self.head_dim,
            Axis.POSITIONS: self.max_length,
            Axis.EXPERTS: self.experts.count if self.experts else 0,
            Axis.EXPERT_MLP: self.experts.mlp if self.experts else 0,
        }[axis]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(self.size, self.tensors[name].axes))

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.tensors)

    def usage_probability(self, tensor: Tensor, tokens: int = 1) -> float:
        """The chance that any of `tokens` tokens uses a tensor, if routing is uniform."""
        if self.experts is None or Axis.EXPERT_MLP not in tensor.axes:
            return 1.0
        return 1 - (1 - self.experts.chosen / self.experts.count) ** tokens
