"""The tokenizer inside a GGUF file, written out as the files that Hugging Face would have."""

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2
from tokenizers import pre_tokenizers

from jetllama.checkpoint_convert.checkpoint import parsing
from jetllama.errors import ConfigError, flag
from jetllama.tokenization.tiktoken_model import LLAMA_3_SPLIT
from jetllama.util.files import Folder

Json = dict[str, Any]
_PREFIX = "tokenizer.ggml."
_FILES = {"gpt2": "tokenizer.json", "llama": "tokenizer.model"}  # By GGUF's name for the kind.
_STOP_NAMES = {  # llama.cpp stops at these, whatever the file says.
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]"),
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
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _PreTokenizer(NamedTuple):
    """The pre-tokenizer's settings, for which GGUF holds only a name."""

    pattern: str | None = None  # The split regex, if it is not GPT-2's.
    individual_digits: bool = False
    nfc: bool = False  # Whether text is put in Unicode's form NFC.
    ignore_merges: bool = False  # Whether a word that is a token skips the merges.
    adds_bos: bool = False  # The default, if the file has no `add_bos_token`.


_QWEN_SPLIT = LLAMA_3_SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")  # A digit at a time, not up to three.
_PRE_TOKENIZERS = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _PreTokenizer(LLAMA_3_SPLIT, ignore_merges=True, adds_bos=True),
    ),
    "smaug-bpe": _PreTokenizer(LLAMA_3_SPLIT, ignore_merges=True),
    "dbrx": _PreTokenizer(LLAMA_3_SPLIT),
    "tekken": _PreTokenizer(_TEKKEN, ignore_merges=True, adds_bos=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer(_QWEN_SPLIT, nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer(individual_digits=True)),
    **dict.fromkeys(("olmo", "mpt"), _PreTokenizer(nfc=True)),
    "gpt-2": _PreTokenizer(),
}


class TokenizerFolder(Folder):
    """A temporary folder of settings files. The tokenizer's file is written on first use."""

    def __init__(self, metadata: Json, family: str) -> None:
        super().__init__(tempfile.mkdtemp(prefix="jetllama-gguf-"))
        weakref.finalize(self, shutil.rmtree, self.location, ignore_errors=True)
        self._metadata = metadata
        self._fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items()}
        self._tokens: list[str] = list(self._fields.get("tokens", ()))
        self._write("config.json", {"model_type": family, "eos_token_id": self._stop_ids()})
        self._write("tokenizer_config.json", self._settings())
        self._write("generation_config.json", self._sampling_defaults())

    def _write(self, name: str, content: Json) -> None:
        Path(self.location, name).write_text(json.dumps(content, indent=1))

    def _token(self, role: str) -> str | None:
        token = self._fields.get(f"{role}_token_id")
        return (
            self._tokens[token] if type(token) is int and 0 <= token < len(self._tokens) else None
        )

    def _stop_ids(self) -> list[int]:
        names = set(_STOP_NAMES)
        for role, usual_names in _STOP_ROLES.items():
            named = self._token(role)
            names.update([named] if named else usual_names)
        return [token for token, name in enumerate(self._tokens) if name in names]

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
            "bos_token": self._token("bos"),
            "eos_token": self._token("eos"),
            "pad_token": self._token("padding"),
            "unk_token": self._token("unknown"),
            "add_bos_token": bool(self._fields.get("add_bos_token", True)),
            "chat_template": [
                {"name": name, "template": text}
                for name, text in templates.items()
                if isinstance(text, str)
            ],
        }

    def _fetch(self, name: str) -> Path | None:
        path = Path(self.location, name)
        if name in _FILES.values() and not path.exists():
            kind = str(self._fields.get("model"))
            if kind not in _FILES:
                raise ConfigError(
                    f"this GGUF file's tokenizer, {kind:.60}, cannot be read; give the original "
                    f"model's as {flag('tokenizer_path')}"
                )
            if name == _FILES[kind]:
                with parsing("this GGUF file's tokenizer"):
                    path.write_bytes(
                        self._byte_level() if kind == "gpt2" else self._sentencepiece()
                    )
        return None if name.startswith("..") else super()._fetch(name)

    def _token_types(self) -> list[int]:
        kinds = self._fields.get("token_type", [TokenType.NORMAL] * len(self._tokens))
        return [int(kind) for kind, _ in zip(kinds, self._tokens, strict=True)]

    def _byte_level(self) -> bytes:
        name = str(self._fields.get("pre"))
        if name not in _PRE_TOKENIZERS:
            raise ConfigError(
                f"this GGUF file's pre-tokenizer, {name:.60}, is not known; give the original "
                f"model's as {flag('tokenizer_path')}"
            )
        pre = _PRE_TOKENIZERS[name]
        ids = {token: number for number, token in enumerate(self._tokens)}
        merges = [merge.partition(" ")[::2] for merge in self._fields["merges"]]
        if not all(left in ids and right in ids and left + right in ids for left, right in merges):
            raise ValueError("it merges tokens that it does not have")
        model = tokenizers.models.BPE(ids, merges, ignore_merges=pre.ignore_merges)
        tokenizer = tokenizers.Tokenizer(model)
        steps: list[Any] = []
        if pre.individual_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if pre.pattern:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(pre.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        if pre.nfc:
            tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
                for token, kind in zip(self._tokens, self._token_types())
                if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
            ]
        )
        if self._fields.get("add_bos_token", pre.adds_bos) and (bos := self._token("bos")):
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                single=[bos, "$A"], special_tokens=[(bos, ids[bos])]
            )
        return str(tokenizer.to_str()).encode()

    def _sentencepiece(self) -> bytes:
        """Builds a tokenizer.model. GGUF numbers the token types as SentencePiece does."""
        kinds = self._token_types()
        # SentencePiece needs exactly one unknown token. Converters may mark none, or padding too.
        unknown = self._tokens.index(self._token("unknown") or "<unk>")
        kinds = [TokenType.UNUSED if kind == TokenType.UNKNOWN else kind for kind in kinds]
        kinds[unknown] = TokenType.UNKNOWN
        scores = self._fields["scores"].tolist()
        if len(set(scores)) == 1:  # The scores were lost, but the tokens are in merge order.
            scores = [-float(token) for token in range(len(scores))]
        model = sentencepiece_model_pb2.ModelProto()
        for token, score, kind in zip(self._tokens, scores, kinds, strict=True):
            model.pieces.add(piece=token.replace(" ", "▁"), score=score, type=kind)
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.trainer_spec.byte_fallback = TokenType.BYTE in kinds
        model.normalizer_spec.add_dummy_prefix = bool(self._fields.get("add_space_prefix", True))
        model.normalizer_spec.remove_extra_whitespaces = False
        return bytes(model.SerializeToString())
