"""A model's family and shape, and the tensors that it is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import pydantic

from jetllama.errors import ConfigError
from jetllama.models.decoder import Decoder
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis, Tensor
from jetllama.models.weights import Supplier, Weights
from jetllama.quantization.schemes import Format, Formats, Scheme


class Settings(pydantic.BaseModel):
    """What a family needs to know beyond the shape. Stored checkpoints hold its fields by name."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def among(cls, raw: dict[str, Any], **worked_out: Any) -> Self:
        """From the keys of config.json that have its fields' names. A null counts as absent."""
        given = {name: raw[name] for name in cls.model_fields if raw.get(name) is not None}
        try:
            return cls(**given | worked_out)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ConfigError(f"`{fault['loc'][0]}` in config.json: {fault['msg']}") from error


@dataclass(frozen=True)
class Family:
    """`build` is the one place where its tensors are declared.

    It runs three ways, by the `Weights` that it is given: to load them, to give their shapes, and to
    list them. So it must not look at what `Weights` returns.
    """

    name: str  # As `model_type` in config.json.
    # Reads config.json, with the family's own defaults, and refuses the settings that it lacks.
    parse_config: Callable[[dict[str, Any]], "ModelConfig"] = field(repr=False)
    build: Callable[["ModelConfig", Weights], Decoder] = field(repr=False)
    settings_type: type[Settings] = field(default=Settings, repr=False)
    # Other ways in which files start a label, each with the start that `build` declares.
    other_prefixes: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # A pattern for the labels of what files may hold and the model does not need.
    unneeded: str | None = field(default=None, repr=False)
    # Whether its activations pass 65,504, the largest float16.
    overflows_float16: bool = field(default=False, repr=False)
    # Whether its keys are large numbers that differ by little, which bfloat16 rounds together.
    too_fine_for_bfloat16: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Declared:
    """Stands for an array in a model's `outline`."""

    kind: Literal["vector", "matrix", "table", "experts"]  # The method of `Supplier` that gives it.
    tensors: tuple[Tensor, ...]


@dataclass
class _Lister:
    """The `Supplier` that only takes note of what is declared."""

    tensors: list[Tensor] = field(default_factory=list)

    def _note(self, declared: Declared) -> Any:
        self.tensors += declared.tensors
        return declared

    def vector(self, *tensors: Tensor) -> Any:
        return self._note(Declared("vector", tensors))

    def matrix(self, *tensors: Tensor) -> Any:
        return self._note(Declared("matrix", tensors))

    def table(self, tensor: Tensor) -> Any:
        return self._note(Declared("table", (tensor,)))

    def experts(self, each: Sequence[Sequence[Tensor]]) -> Any:
        return self._note(Declared("experts", tuple(chain.from_iterable(each))))

    def local_size(self, axis: Axis) -> int:
        return 0


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # For each token.
    mlp: int  # The width of each.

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
    tied: bool = False  # Whether the head is the embedding again.
    _: KW_ONLY
    family: Family
    settings: Any = None  # Of the family's `settings_type`. None stands for its defaults.
    windows: tuple[int | None, ...] = ()  # How far back each layer attends, if any has a limit.
    experts: Experts | None = None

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

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def build(self, supplier: Supplier) -> Decoder:
        return self.family.build(self, Weights(supplier))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By name, in the order that the family declares them."""
        lister = _Lister()
        self.build(lister)
        return {tensor.name: tensor for tensor in lister.tensors}

    @cached_property
    def outline(self) -> Decoder:
        """The decoder with a `Declared` in place of each array."""
        return self.build(_Lister())

    def formats(self, scheme: Scheme | None) -> Formats:
        """Those of the tensors, when we quantize the model ourselves."""
        return {name: Format(tensor.scheme(scheme)) for name, tensor in self.tensors.items()}

    def size(self, axis: Axis) -> int:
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

    def share_used(self, tensor: Tensor, tokens: int = 1) -> float:
        """The chance that some of this many tokens use a tensor, if experts are chosen evenly."""
        if self.experts is None or Axis.EXPERT_MLP not in tensor.axes:
            return 1.0
        return 1 - (1 - self.experts.chosen / self.experts.count) ** tokens
