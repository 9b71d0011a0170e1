"""Finds whether a Hugging Face checkpoint embeds or reranks, as sentence-transformers would."""

import json
import logging
from typing import Any, NamedTuple

from jetllama.checkpoint_convert.checkpoint import parsing
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor, list_tensors
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.pooling import Dense, Mode, Pooling
from jetllama.util.files import Folder, read_text

logger = logging.getLogger(__name__)
_MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TEXT_SETTINGS = "sentence_bert_config.json"
_USUAL_PROMPTS = {"query": "", "document": ""}  # Every model that embeds answers to these names.
_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_DENSE_SUFFIX = "/linear"  # The label of a module's dense layer is its folder, and then this.


class _Module(NamedTuple):
    kind: str  # The name of its class.
    path: str  # Its folder.


def _read_modules(folder: Folder) -> list[_Module]:
    if (path := folder.find(_MODULES)) is None:
        return []
    with parsing(_MODULES):
        entries = json.loads(read_text(path))
        if not (isinstance(entries, list) and entries):
            raise ValueError("it must hold a list of modules")
        return [_Module(each["type"].rpartition(".")[2], each["path"]) for each in entries]


def _known(what: str, name: object, known: dict[str, Any]) -> Any:
    """Looks up a name, or a class by the last part of its path."""
    short = str(name).rpartition(".")[2]
    if short not in known:
        raise ConfigError(f"unsupported {what}: {short:.60}; jetllama has {', '.join(known)}")
    return known[short]


def _mode(settings: dict[str, Any]) -> Mode:
    """Older files have a flag for each mode, such as `pooling_mode_mean_tokens`."""
    flags = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    older = [
        key.removeprefix("pooling_mode_").replace("_tokens", "").replace("_token", "")
        for key in flags
    ]
    named = settings.get("pooling_mode") or older or "mean"
    mode: Mode = _known("pooling", named if isinstance(named, str) else " and ".join(named), _MODES)
    return mode


def _dense(folder: Folder, path: str) -> Dense:
    name = f"{path}/config.json"
    folder.require(name)
    settings = folder.json(name)
    if settings.get("use_residual"):
        raise ConfigError(f"unsupported pooling: the dense layer in {path:.60} has a residual")
    activation = _known("activation", settings.get("activation_function", "Tanh"), _ACTIVATIONS)
    with parsing(name):
        return Dense(
            label=path + _DENSE_SUFFIX,
            outputs=settings["out_features"],
            bias=settings.get("bias", True),
            activation=activation,
        )


def _from_modules(folder: Folder, modules: list[_Module], has_prompt: bool) -> Pooling:
    kinds = [module.kind for module in modules]
    dense = tuple(_dense(folder, module.path) for module in modules if module.kind == "Dense")
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (usual, [*usual, "Normalize"]):
        raise ConfigError(
            f"unsupported architecture: {_MODULES} has {', '.join(kinds):.200}; jetllama runs a "
            "Transformer and Pooling, then any Dense layers, then Normalize"
        )
    name = f"{modules[1].path}/config.json"
    if not (settings := folder.json(name)):
        raise ConfigError(f"{folder.location} has no {name}")
    if has_prompt and not settings.get("include_prompt", True):
        raise ConfigError("unsupported pooling: it leaves out the prompt (`include_prompt`)")
    with parsing(name):
        mode = _mode(settings)
    return Pooling(task="embed", mode=mode, dense=dense, normalizes="Normalize" in kinds)


def _from_classifier(config: ModelConfig, raw: dict[str, Any]) -> Pooling:
    with parsing("config.json"):
        labels = len(raw.get("id2label") or ()) or raw.get("num_labels", 2)
        pooling = config.family.classifier(raw)
    _check_one_label(labels)
    return pooling


def _check_one_label(labels: int) -> None:
    if labels != 1:
        raise ConfigError(
            f"unsupported architecture: it classifies into {labels} labels, and a reranker has 1"
        )


def _has_sigmoid(raw: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Each generation of CrossEncoder has saved its activation in another place."""
    with parsing("config.json"):
        activation = (
            settings.get("activation_fn")
            or (raw.get("sentence_transformers") or {}).get("activation_fn")
            or raw.get("sbert_ce_default_activation_function")
        )
    return bool(_known("activation", activation or "Sigmoid", {"Sigmoid": True, "Identity": False}))


def _changed(pooling: Pooling, **fields: Any) -> Pooling:
    """Unlike `model_copy`, this checks the new values."""
    return Pooling.model_validate(pooling.model_dump() | fields)


def _with_prompts(pooling: Pooling, prompts: dict[str, str], default_name: str | None) -> Pooling:
    if pooling.task == "embed":
        prompts = _USUAL_PROMPTS | prompts
    if default_name not in (None, *prompts):
        raise ValueError(f"it has no prompt {default_name!r:.60}")
    return _changed(pooling, prompts=list(prompts.items()), default_prompt_name=default_name)


def _with_text_settings(pooling: Pooling, folder: Folder, config: ModelConfig) -> Pooling:
    """Adds how a text becomes tokens."""
    settings = folder.json(_TEXT_SETTINGS)
    with parsing(f"{_TEXT_SETTINGS} or tokenizer_config.json"):
        if "message" in (settings.get("modality_config") or ()):
            raise ConfigError(
                "unsupported architecture: it puts each text through its chat template "
                f"(`modality_config` in {_TEXT_SETTINGS})"
            )
        length = (
            ((settings.get("processing_kwargs") or {}).get("text") or {}).get("max_length")
            or settings.get("max_seq_length")
            or folder.json("tokenizer_config.json").get("model_max_length")
        )
        return _changed(
            pooling,
            max_length=min(int(length), config.max_length) if length else None,
            lowers_case=settings.get("do_lower_case") or False,
            marks_second_text=config.skeleton.token_types is not None,
        )


def find_pooling(folder: Folder, config: ModelConfig, raw: dict[str, Any]) -> Pooling | None:
    """None for a model that generates. `raw` is its config.json."""
    classifies = any(
        str(each).endswith("ForSequenceClassification") for each in raw.get("architectures") or ()
    )
    modules = _read_modules(folder)
    if not (modules or classifies or config.is_encoder):
        return None
    if [module.kind for module in modules] == ["Transformer", "LogitScore"]:
        return None  # A reranker that answers "yes" or "no" as text.
    settings = folder.json(_MODEL_SETTINGS)
    with parsing(_MODEL_SETTINGS):
        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}

    if classifies:
        pooling = _from_classifier(config, raw)
    elif modules:
        pooling = _from_modules(folder, modules, has_prompt=any(prompts.values()))
    else:
        pooling = Pooling(task="embed", mode="mean")
    if classifies or settings.get("model_type") == "CrossEncoder":
        _check_one_label(pooling.dense[-1].outputs if pooling.dense else config.embed)
        pooling = _changed(pooling, task="score", has_sigmoid=_has_sigmoid(raw, settings))
    elif width := settings.get("truncate_dim"):
        logger.warning(
            "Ignoring `truncate_dim` in %s; for vectors of that size, ask for dimensions=%.20s",
            _MODEL_SETTINGS,
            width,
        )
    with parsing(_MODEL_SETTINGS):
        pooling = _with_prompts(pooling, prompts, settings.get("default_prompt_name"))
    return _with_text_settings(pooling, folder, config)


def dense_tensors(folder: Folder, pooling: Pooling) -> dict[str, FileTensor]:
    """The tensors of the dense layers that have folders of their own, by label."""
    found = {}
    for dense in pooling.dense:
        if dense.label.endswith(_DENSE_SUFFIX):
            module = dense.label.removesuffix(_DENSE_SUFFIX)
            path = folder.find(f"{module}/model.safetensors")
            for tensor in list_tensors(path or folder.require(f"{module}/pytorch_model.bin")):
                found[f"{module}/{tensor.label}"] = tensor
    return found
