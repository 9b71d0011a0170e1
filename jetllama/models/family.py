"""What an architecture provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import pydantic

from jetllama.errors import ConfigError
from jetllama.models.decoder import Decoder
from jetllama.models.weights import Weights

if TYPE_CHECKING:
    from jetllama.models.config import ModelConfig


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
