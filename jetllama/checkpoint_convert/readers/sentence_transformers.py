"""Finds whether a Hugging Face checkpoint embeds or reranks, as sentence-transformers would."""

import json
from typing import Any

from jetllama.checkpoint_convert.checkpoint import parsing
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor, list_tensors
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.pooling import Dense, Mode, Pooling
from jetllama.util.files import Folder, read_text

_MODULES = "modules.json"
_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_DENSE_SUFFIX = "/linear"  # The label of a module's dense layer is its folder, and then this.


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
    settings = folder.json(f"{path}/config.json")
    if settings.get("use_residual"):
        raise ConfigError(f"unsupported pooling: the dense layer in {path:.60} has a residual")
    return Dense(
        label=path + _DENSE_SUFFIX,
        outputs=settings["out_features"],
        bias=settings.get("bias", True),
        activation=_known("activation", settings.get("activation_function", "Tanh"), _ACTIVATIONS),
    )


def _embedding(folder: Folder, modules: list[dict[str, Any]], prompts: dict[str, str]) -> Pooling:
    """With no modules, an encoder's tokens are averaged."""
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    dense = [
        _dense(folder, module["path"]) for module, kind in zip(modules, kinds) if kind == "Dense"
    ]
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in ([], usual, [*usual, "Normalize"]):
        raise ConfigError(
            f"unsupported architecture: {_MODULES} has {', '.join(kinds):.200}; jetllama runs a "
            "Transformer and Pooling, then any Dense layers, then Normalize"
        )
    settings = folder.json(f"{modules[1]['path']}/config.json") if modules else {}
    if modules and not settings:
        raise ConfigError(f"{folder.location} has no {modules[1]['path']}/config.json")
    if not settings.get("include_prompt", True) and any(prompts.values()):
        raise ConfigError("unsupported pooling: it leaves out the prompt (`include_prompt`)")
    return Pooling(
        task="embed", mode=_mode(settings), dense=tuple(dense), normalizes="Normalize" in kinds
    )


def _scoring(config: ModelConfig, raw: dict[str, Any], settings: dict[str, Any]) -> Pooling:
    labels = len(raw.get("id2label") or ()) or raw.get("num_labels", 2)
    if labels != 1:
        raise ConfigError(
            f"unsupported architecture: it classifies into {labels} labels, and a reranker has 1"
        )
    activation = (
        settings.get("activation_fn")
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    has_sigmoid = _known(
        "activation", activation or "Sigmoid", {"Sigmoid": True, "Identity": False}
    )
    return config.family.classifier(raw).model_copy(update={"has_sigmoid": has_sigmoid})


def find_pooling(folder: Folder, config: ModelConfig, raw: dict[str, Any]) -> Pooling | None:
    """None for a model that generates. `raw` is its config.json."""
    classifies = any(
        str(each).endswith("ForSequenceClassification") for each in raw.get("architectures") or ()
    )
    path = folder.find(_MODULES)
    if not (path or classifies or config.is_encoder):
        return None
    with parsing("a file of its sentence-transformers settings"):
        settings = folder.json("config_sentence_transformers.json")
        text = folder.json("sentence_bert_config.json")
        prompts = settings.get("prompts") or {}
        if classifies:
            pooling = _scoring(config, raw, settings)
        else:
            pooling = _embedding(folder, json.loads(read_text(path)) if path else [], prompts)
        length = text.get("max_seq_length") or folder.json("tokenizer_config.json").get(
            "model_max_length"
        )
        default_prompt_name = settings.get("default_prompt_name")
        if default_prompt_name not in (None, *prompts):
            raise ValueError(f"it has no prompt {default_prompt_name!r:.60}")
        rest = {
            "max_length": length and min(int(length), config.max_length),
            "lowers_case": text.get("do_lower_case", False),
            "marks_second_text": config.skeleton.token_types is not None,
            "prompts": list(prompts.items()),
            "default_prompt_name": default_prompt_name,
        }
        return Pooling.model_validate(pooling.model_dump() | rest)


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
