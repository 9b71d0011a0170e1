"""What an architecture provides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jetllama.models.decoder import Decoder
from jetllama.models.weights import Weights

if TYPE_CHECKING:
    from jetllama.models.config import ModelConfig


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
