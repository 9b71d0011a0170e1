"""LoRA adapters as PEFT saves them: adapter_config.json, and the factors of each module."""

import math
import re
from abc import ABC, abstractmethod
from hashlib import blake2b
from typing import Any

import numpy as np
import pydantic
import regex

from jetllama.checkpoint_convert.checkpoint import check_float
from jetllama.checkpoint_convert.readers.arrays import NamedArrays, list_arrays
from jetllama.checkpoint_convert.readers.tensor_files import (
    FileTensor,
    index_by_label,
    list_tensors,
)
from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.lora import adaptable_matmuls, tower_projections
from jetllama.models.tensors import Tensor
from jetllama.step import Adapter, Factors
from jetllama.util.files import Folder

ADAPTER_CONFIG = "adapter_config.json"
DIGEST_BYTES = 16
_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.\w+)?\.weight")
_PATTERN_SECONDS = 0.1
# Settings under which an adapter is more than the base plus b @ a, and what users call each.
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trained token embeddings",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted experts or other bare parameters",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These initializations also change the base's weights, which the adapter does not hold.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class AdapterSettings(pydantic.BaseModel):
    """What we use of adapter_config.json, with PEFT's defaults."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str = ""
    revision: str | None = None  # The base model's revision.
    r: pydantic.PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: dict[str, Any], module: str, default: float) -> float:
    """The value of the first regex that matches the end of the module's name."""
    for pattern, value in patterns.items():
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=_PATTERN_SECONDS):
                return float(value)
        except (regex.error, TimeoutError) as error:
            raise ConfigError(f"its pattern {pattern!r:.80} cannot be used: {error}") from error
    return default


def _refuse_variants(raw: dict[str, Any]) -> None:
    if (kind := raw.get("peft_type") or "LORA") != "LORA":
        raise ConfigError(f"its `peft_type` is {kind!r:.40}, and only LORA is read")
    merge = "merge it with PEFT's `merge_and_unload`, and serve the result"
    for name, known_as in _VARIANTS.items():
        if raw.get(name):
            raise ConfigError(f"it uses {known_as} (`{name}`); {merge}")
    if raw.get("bias") not in (None, "none"):
        raise ConfigError(f"it has trained the base's biases (`bias`); {merge}")
    if (start := str(raw.get("init_lora_weights")).lower()).startswith(_BASE_CHANGING_INITS):
        raise ConfigError(f"it needs a base changed by {start:.40} (`init_lora_weights`); {merge}")


def _settings(folder: Folder) -> AdapterSettings:
    if not folder.find(ADAPTER_CONFIG):
        raise ConfigError(f"it has no {ADAPTER_CONFIG}")
    raw = folder.json(ADAPTER_CONFIG)
    _refuse_variants(raw)
    try:
        return AdapterSettings(**{name: value for name, value in raw.items() if value is not None})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"`{problem['loc'][0]}` in {ADAPTER_CONFIG}: {problem['msg']}") from error


class AdapterReader(ABC):
    """An adapter whose settings have been read and checked."""

    settings: AdapterSettings
    origin: str  # What messages call it.

    @abstractmethod
    def _list_tensors(self) -> list[FileTensor]: ...

    def _error(self, cause: ConfigError) -> ConfigError:
        return ConfigError(f"the adapter {self.origin} cannot be used: {cause}")

    def read(self, name: str, model: ModelConfig, dtype: Any, max_rank: int | None) -> Adapter:
        factors = self.read_factors(model, dtype, max_rank)
        names = [tensor.name for tensor in tower_projections(model)]
        in_tower = [factors.pop(each) for each in names if each in factors]
        digest = blake2b(digest_size=DIGEST_BYTES)
        for tensor_name, pair in factors.items():
            digest.update(f"{tensor_name} {len(pair.a)} ".encode())
            digest.update(pair.a.tobytes() + pair.b.tobytes())
        return Adapter(name, digest.digest(), factors, any(pair.b.any() for pair in in_tower))

    def read_factors(
        self, model: ModelConfig, dtype: Any, max_rank: int | None
    ) -> dict[str, Factors]:
        """Reads the factors in `dtype`, by tensor name. Every shape is checked first."""
        factors = {}
        try:
            for tensor, (module, a, b) in self._match(model, max_rank).items():
                rows = b.read_all().astype(np.float32) * np.float32(self.settings.scale(module))
                if tensor.view:
                    rows = rows[tensor.view.rows(slice(0, model.size(tensor.axes[0])))]
                factors[tensor.name] = pair = Factors(
                    a.read_all().astype(dtype), rows.astype(dtype)
                )
                if not all(np.isfinite(factor).all() for factor in pair):
                    raise ConfigError(f"{module} holds values that are not finite")
        except ConfigError as error:
            raise self._error(error) from error
        return factors

    def _match(
        self, model: ModelConfig, max_rank: int | None
    ) -> dict[Tensor, tuple[str, FileTensor, FileTensor]]:
        """For each adapted tensor: the module's name in the file, and its two factors."""
        tensors = [tensor for projections in adaptable_matmuls(model) for tensor in projections]
        tensors += tower_projections(model)
        labels = {tensor.label for tensor in tensors}
        pairs: dict[str, dict[str, FileTensor]] = {}
        for label, stored in index_by_label(model, self._list_tensors(), _WRAPPER).items():
            factor = _FACTOR.fullmatch(label)
            if not factor or f"{factor[1]}.weight" not in labels:
                raise ConfigError(
                    f"it changes {label:.120}, which is not an attention or MLP projection of this "
                    f"model{self._base_model_hint()}"
                )
            check_float(label, stored.dtype)
            pairs.setdefault(f"{factor[1]}.weight", {})[factor[2]] = stored
        if not pairs:
            raise ConfigError("it has no factors")
        return {
            tensor: self._checked(model, tensor, pairs[tensor.label], max_rank)
            for tensor in tensors
            if tensor.label in pairs
        }

    def _checked(
        self, model: ModelConfig, tensor: Tensor, pair: dict[str, FileTensor], max_rank: int | None
    ) -> tuple[str, FileTensor, FileTensor]:
        written = next(iter(pair.values())).label.removeprefix(_WRAPPER)
        module = written.rpartition(".lora_")[0]
        if len(pair) < 2 or any(len(stored.shape) != 2 for stored in pair.values()):
            raise ConfigError(f"{module} needs two matrices, lora_A and lora_B")
        (rank, inputs), (outputs, rank_of_b) = pair["A"].shape, pair["B"].shape
        rows, columns = model.shape(tensor.name)
        expected = (tensor.view.stored_rows if tensor.view else rows, columns)
        if (outputs, inputs) != expected:
            raise ConfigError(
                f"its {module} has shape {(outputs, inputs)}, and this model's has {expected}"
                f"{self._base_model_hint()}"
            )
        if not rank == rank_of_b == self.settings.rank(module):
            raise ConfigError(
                f"its {module} has factors of rank {rank} and {rank_of_b}, but {ADAPTER_CONFIG} "
                f"says {self.settings.rank(module)}"
            )
        if max_rank is not None and rank > max_rank:
            largest = max([self.settings.r, *self.settings.rank_pattern.values()])
            raise ConfigError(
                f"its {module} has rank {rank}, and the limit is {max_rank}; start with "
                f"{flag('max_lora_rank', largest)}"
            )
        return module, pair["A"], pair["B"]

    def _base_model_hint(self) -> str:
        base = self.settings.base_model_name_or_path
        return f"; it was trained on {base:.100}" if base else ""


class PeftAdapter(AdapterReader):
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.origin = folder.location
        try:
            self.settings = _settings(folder)
        except ConfigError as error:
            raise self._error(error) from error

    def _list_tensors(self) -> list[FileTensor]:
        find = self.folder.find
        path = find("adapter_model.safetensors") or find("adapter_model.bin")
        if path is None:
            raise ConfigError("it has no adapter_model.safetensors or adapter_model.bin")
        return list_tensors(path)


class ArrayAdapter(AdapterReader):
    """Factors by PEFT's names. Their shapes give their ranks, and their scale is `alpha` over that."""

    origin = "in these arrays"

    def __init__(self, arrays: NamedArrays, alpha: float) -> None:
        self._tensors = list_arrays(arrays)
        ranks = {
            factor[1]: tensor.shape[0]
            for tensor in self._tensors
            if (factor := _FACTOR.fullmatch(tensor.label.removeprefix(_WRAPPER)))
            and factor[2] == "A"
            and tensor.shape
        }
        usual = max(ranks.values(), default=1)
        others = {re.escape(module): rank for module, rank in ranks.items() if rank != usual}
        try:
            self.settings = AdapterSettings(r=usual, rank_pattern=others, lora_alpha=alpha)
        except pydantic.ValidationError as error:
            raise self._error(
                ConfigError("it needs a finite `alpha`, and ranks above 0")
            ) from error

    def _list_tensors(self) -> list[FileTensor]:
        return self._tensors
