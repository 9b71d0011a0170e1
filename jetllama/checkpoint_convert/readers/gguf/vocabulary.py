"""The tokenizer inside a GGUF file, written out as the files that Hugging Face would have."""

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from jetllama.checkpoint_convert.checkpoint import parsing
from jetllama.checkpoint_convert.readers.gguf.tokenizer_files import (
    FILE_NAMES,
    Vocabulary,
    tokenizer_file,
)
from jetllama.tokenization.markers import GEMMA_RESPONSE
from jetllama.util.files import Folder

Json = dict[str, Any]
_STOP_NAMES = {  # llama.cpp stops at these, whatever the file says.
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]", GEMMA_RESPONSE),
}
# llama.cpp also stops at the tokens with these roles, which include the separators of
# fill-in-the-middle. If the file gives no id for a role, its token is found by these names.
_STOP_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_SAMPLING = {  # GGUF's names, and those of generation_config.json.
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class TokenizerFolder(Folder):
    """A temporary folder of settings files. The tokenizer's file is written on first use."""

    def __init__(self, metadata: Json, family: str) -> None:
        super().__init__(tempfile.mkdtemp(prefix="jetllama-gguf-"))
        weakref.finalize(self, shutil.rmtree, self.location, ignore_errors=True)
        self._metadata = metadata
        self._family = family
        self._vocabulary = Vocabulary(metadata)
        self._write("config.json", {"model_type": family, "eos_token_id": self._stop_ids()})
        self._write("tokenizer_config.json", self._settings())
        self._write("generation_config.json", self._sampling_defaults())

    def _write(self, name: str, content: Json) -> None:
        Path(self.location, name).write_text(json.dumps(content, indent=1))

    def _stop_ids(self) -> list[int]:
        names = set(_STOP_NAMES)
        for role, usual_names in _STOP_ROLES.items():
            named = self._vocabulary.token(role)
            names.update([named] if named else usual_names)
        tokens = self._vocabulary.tokens
        if GEMMA_RESPONSE in tokens:
            names.discard("</s>")  # In Gemma 4 it is an HTML tag.
        return [token for token, name in enumerate(tokens) if name in names]

    def _sampling_defaults(self) -> Json:
        found = {
            name: self._metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()
        }
        return {name: value for name, value in found.items() if value is not None}

    def _settings(self) -> Json:
        templates = {
            "default": self._metadata.get("tokenizer.chat_template"),
            "tool_use": self._metadata.get("tokenizer.chat_template.tool_use"),
        }
        return {
            "bos_token": self._vocabulary.token("bos"),
            "eos_token": self._vocabulary.token("eos"),
            "pad_token": self._vocabulary.token("padding"),
            "unk_token": self._vocabulary.token("unknown"),
            "add_bos_token": bool(self._vocabulary.fields.get("add_bos_token", True)),
            "chat_template": [
                {"name": name, "template": text}
                for name, text in templates.items()
                if isinstance(text, str)
            ],
        }

    def _fetch(self, name: str) -> Path | None:
        path = Path(self.location, name)
        if name in FILE_NAMES and not path.exists():
            file = tokenizer_file(self._vocabulary, self._family)
            if name == file.name:
                with parsing("this GGUF file's tokenizer"):
                    path.write_bytes(file.build(self._vocabulary))
        return None if name.startswith("..") else super()._fetch(name)
