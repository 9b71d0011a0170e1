"""What a model gives in place of tokens, if it embeds or reranks texts. It imports no JAX."""

from typing import Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

Mode = Literal["cls", "mean", "max", "last"]
Vector = NDArray[np.float32]
SECOND_TEXT = 1 << 24  # Added to the tokens of a pair's second text, if the model tells them apart.


class Dense(pydantic.BaseModel, extra="forbid", frozen=True):
    """A linear layer after pooling."""

    label: str  # Of its module in a Hugging Face file.
    outputs: pydantic.PositiveInt
    bias: bool = True
    activation: str | None = None  # One of `activations.ACTIVATIONS`.
    norm_label: str | None = None  # Of a layer norm with no bias, which comes last.


class Pooling(pydantic.BaseModel, extra="forbid", frozen=True):
    """Stored checkpoints hold these fields by name."""

    task: Literal["embed", "score"]
    mode: Mode  # How a text's hidden states become one.
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False  # Whether an embedding is scaled to unit length.
    has_sigmoid: bool = False  # Whether a score is put between 0 and 1.
    max_length: pydantic.PositiveInt | None = None  # What it was trained on, if under its limit.
    lowers_case: bool = False
    marks_second_text: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # Names, and what each puts before a text.
    default_prompt_name: str | None = None

    def embedding(self, pooled: Vector, dimensions: int | None = None) -> Vector:
        """The first `dimensions` of a vector, for a model that was trained to be cut so."""
        kept = pooled[:dimensions]
        return kept / max(float(np.linalg.norm(kept)), 1e-12) if self.normalizes else kept

    def score(self, pooled: Vector) -> float:
        logit = float(pooled[0])
        return float(np.exp(-np.logaddexp(0, -logit))) if self.has_sigmoid else logit
