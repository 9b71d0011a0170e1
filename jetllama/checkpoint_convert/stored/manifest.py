"""The schema of jetllama.json, format version 3. docs/checkpoint-format.md describes it.

It spells out each field, apart from the classes in `models`, so that those can change and stored
checkpoints still open.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from jetllama.checkpoint_convert.stored.digests import digest
from jetllama.errors import ConfigError
from jetllama.models.config import Experts, ModelConfig
from jetllama.models.families import find_family
from jetllama.models.rope import Rope
from jetllama.pooling import Pooling
from jetllama.vision import Vision

MANIFEST = "jetllama.json"
FORMAT_VERSION = 3
_OWN_DIGEST = "digest"


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RopeEntry(_Entry):
    theta: float
    kind: str
    factor: float
    low: float
    high: float
    original_length: int
    magnitude: float = 1.0
    turned: int | None = None
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()
    truncated: bool = True


class ExpertsEntry(_Entry):
    count: int
    chosen: int
    mlp: int


class ModelEntry(_Entry):
    family: str
    layers: int
    embed: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_length: int
    rope: RopeEntry
    norm_epsilon: float
    tied: bool
    windows: tuple[int | None, ...] = ()
    experts: ExpertsEntry | None = None
    pooling: Pooling | None = None
    vision: Vision | None = None
    settings: dict[str, Any] = {}  # The fields of the family's `Settings`.

    @classmethod
    def of(cls, config: ModelConfig) -> "ModelEntry":
        values = {name: getattr(config, name) for name in cls.model_fields}
        values["family"] = config.family.name
        values["settings"] = config.settings.model_dump(mode="json")
        return cls.model_validate(values, from_attributes=True)

    def config(self) -> ModelConfig:
        values = self.model_dump()
        family = values["family"] = find_family(self.family)
        values["pooling"] = self.pooling
        values["vision"] = self.vision
        values["rope"] = Rope(**values["rope"])
        values["experts"] = self.experts and Experts(**values["experts"])
        try:
            values["settings"] = family.settings_type.model_validate(self.settings)
        except ValidationError as error:
            setting = error.errors()[0]["loc"][0]
            raise ConfigError(
                f"the model's `{setting}` is not understood; upgrade jetllama"
            ) from error
        return ModelConfig(**values)


class ArrayEntry(_Entry):
    shape: tuple[int, ...]
    dtype: str
    chunk: tuple[int, ...]
    digests: list[str]


class TensorEntry(_Entry):
    shape: tuple[int, ...]
    scheme: str | None
    group: str
    arrays: dict[str, ArrayEntry]  # By part: values, scales, offsets or order.
    order: str | None = None  # See `Format.order`.


class Manifest(_Entry):
    format_version: Literal[2, 3] = 3  # Version 2 is version 3 without some optional fields.
    model: ModelEntry
    scheme: str | None  # The scheme that was requested. Each tensor records its own.
    converted_from: str
    data: str
    files: dict[str, str]  # The digest of each file that came with the tokenizer.
    tensors: dict[str, TensorEntry]

    def to_json(self) -> dict[str, Any]:
        content = self.model_dump(mode="json")
        return {**content, _OWN_DIGEST: _digest_of(content)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], location: str) -> "Manifest":
        content = {key: value for key, value in stored.items() if key != _OWN_DIGEST}
        if stored.get(_OWN_DIGEST) != _digest_of(content):
            raise ConfigError(
                f"{location} is damaged or was edited: its checksum differs; copy or convert the "
                "checkpoint again"
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ConfigError(
                f"`{field}` in {location} is not understood; upgrade jetllama"
            ) from error


def _digest_of(content: dict[str, Any]) -> str:
    """The digest of the manifest's content, whatever its key order and whitespace."""
    return digest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
