"""Builds a tokenizer.json or a tokenizer.model from the vocabulary in a GGUF file."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers

from jetllama.errors import ConfigError, flag
from jetllama.tokenization import markers
from jetllama.tokenization.tiktoken_model import LLAMA_3_SPLIT, O200K_SPLIT

_Merges = list[tuple[str, str]]
_MAX_PIECE_LENGTH = 64  # Phi-3's longest has 16 characters.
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
# Qwen3.5 counts combining marks as letters.
_QWEN_35_SPLIT = _QWEN_SPLIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
_PRE_TOKENIZERS = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _PreTokenizer(LLAMA_3_SPLIT, ignore_merges=True, adds_bos=True),
    ),
    "smaug-bpe": _PreTokenizer(LLAMA_3_SPLIT, ignore_merges=True),
    "dbrx": _PreTokenizer(LLAMA_3_SPLIT),
    **dict.fromkeys(("gpt-4o", "llama4"), _PreTokenizer(O200K_SPLIT, ignore_merges=True)),
    **dict.fromkeys(
        ("tekken", "pixtral"), _PreTokenizer(_TEKKEN, ignore_merges=True, adds_bos=True)
    ),
    "qwen35": _PreTokenizer(_QWEN_35_SPLIT, nfc=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer(_QWEN_SPLIT, nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer(individual_digits=True)),
    **dict.fromkeys(("olmo", "mpt"), _PreTokenizer(nfc=True)),
    **dict.fromkeys(("gpt-2", "phi-2"), _PreTokenizer()),
}
_GEMMA_4_MARKERS = (  # They are special in the original, and the converter makes them plain.
    *(markers.GEMMA_CHANNEL, markers.GEMMA_END_CHANNEL, markers.GEMMA_QUOTE),
    *(markers.GEMMA_CALL, markers.GEMMA_END_CALL),
    *(markers.GEMMA_RESPONSE, markers.GEMMA_END_RESPONSE),
)
_PHI_3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    """The `tokenizer.ggml` part of a file's metadata."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.fields = {key.removeprefix("tokenizer.ggml."): each for key, each in metadata.items()}
        self.tokens: list[str] = list(self.fields.get("tokens", ()))

    def token(self, role: str) -> str | None:
        token = self.fields.get(f"{role}_token_id")
        return self.tokens[token] if type(token) is int and 0 <= token < len(self.tokens) else None

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def types(self) -> list[int]:
        kinds = self.fields.get("token_type", [TokenType.NORMAL] * len(self.tokens))
        return [int(kind) for kind, _ in zip(kinds, self.tokens, strict=True)]

    def scores(self) -> list[float]:
        scores: list[float] = self.fields["scores"].tolist()
        if len(set(scores)) == 1:  # The scores were lost, but the tokens are in merge order.
            return [-float(token) for token in range(len(scores))]
        return scores

    def merges(self) -> _Merges:
        ids, merges = self.ids, [merge.partition(" ")[::2] for merge in self.fields["merges"]]
        if not all(left in ids and right in ids and left + right in ids for left, right in merges):
            raise ValueError("it merges tokens that it does not have")
        return merges

    def merges_by_score(self) -> _Merges:
        """The merges that SentencePiece would make: any two pieces that join into a third."""
        entries = zip(self.tokens, self.scores(), self.types(), strict=True)
        scores = {token: score for token, score, kind in entries if kind == TokenType.NORMAL}
        return [
            (token[:cut], token[cut:])
            for token in sorted(scores, key=lambda token: -scores[token])
            for cut in range(1, min(len(token), _MAX_PIECE_LENGTH))
            if token[:cut] in scores and token[cut:] in scores
        ]


def _cannot_read(what: str) -> ConfigError:
    return ConfigError(
        f"this GGUF file's {what}; give the original model's as {flag('tokenizer_path')}"
    )


def _to_json(
    tokenizer: tokenizers.Tokenizer,
    vocabulary: Vocabulary,
    adds_bos: bool,
    also_special: Collection[str] = (),
    strips_spaces_after: Callable[[str], bool] = lambda token: False,
) -> bytes:
    """Gives a tokenizer the file's added tokens and its BOS, and serializes it."""
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                special=kind == TokenType.CONTROL or token in also_special,
                rstrip=strips_spaces_after(token),
                normalized=False,
            )
            for token, kind in zip(vocabulary.tokens, vocabulary.types())
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) or token in also_special
        ]
    )
    if adds_bos and (bos := vocabulary.token("bos")):
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, vocabulary.ids[bos])]
        )
    return str(tokenizer.to_str()).encode()


def _byte_level(vocabulary: Vocabulary) -> bytes:
    name = str(vocabulary.fields.get("pre"))
    if name not in _PRE_TOKENIZERS:
        raise _cannot_read(f"pre-tokenizer, {name:.60}, is not known")
    pre = _PRE_TOKENIZERS[name]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary.ids, vocabulary.merges(), ignore_merges=pre.ignore_merges)
    )
    steps: list[Any] = []
    if pre.individual_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if pre.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(pre.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if pre.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return _to_json(tokenizer, vocabulary, vocabulary.fields.get("add_bos_token", pre.adds_bos))


def _with_byte_fallback(
    vocabulary: Vocabulary, merges: _Merges, adds_prefix_space: bool
) -> tokenizers.Tokenizer:
    """BPE over characters, which spells a space as SentencePiece does, and does not split words."""
    model = tokenizers.models.BPE(vocabulary.ids, merges, byte_fallback=True)
    normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_prefix_space:
        normalizing.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _gemma_4(vocabulary: Vocabulary) -> bytes:
    """It always needs BOS, though early files say otherwise."""
    tokenizer = _with_byte_fallback(vocabulary, vocabulary.merges(), adds_prefix_space=False)
    return _to_json(tokenizer, vocabulary, adds_bos=True, also_special=_GEMMA_4_MARKERS)


def _phi_3(vocabulary: Vocabulary) -> bytes:
    """Its chat tokens swallow the whitespace after them, which a tokenizer.model cannot say."""
    fields = vocabulary.fields
    tokenizer = _with_byte_fallback(
        vocabulary, vocabulary.merges_by_score(), fields.get("add_space_prefix", True)
    )
    return _to_json(
        tokenizer,
        vocabulary,
        fields.get("add_bos_token", True),
        also_special=_PHI_3_UNSTRIPPED,
        strips_spaces_after=lambda token: token not in _PHI_3_UNSTRIPPED,
    )


def _sentencepiece(vocabulary: Vocabulary) -> bytes:
    """GGUF numbers the token types as SentencePiece does."""
    # SentencePiece needs exactly one unknown token. Converters may mark none, or padding too.
    unknown = vocabulary.tokens.index(vocabulary.token("unknown") or "<unk>")
    kinds = [TokenType.UNUSED if kind == TokenType.UNKNOWN else kind for kind in vocabulary.types()]
    kinds[unknown] = TokenType.UNKNOWN
    model = sentencepiece_model_pb2.ModelProto()
    for token, score, kind in zip(vocabulary.tokens, vocabulary.scores(), kinds, strict=True):
        model.pieces.add(piece=token.replace(" ", "▁"), score=score, type=kind)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = TokenType.BYTE in kinds
    model.normalizer_spec.add_dummy_prefix = bool(vocabulary.fields.get("add_space_prefix", True))
    model.normalizer_spec.remove_extra_whitespaces = False
    return bytes(model.SerializeToString())


class TokenizerFile(NamedTuple):
    name: str
    build: Callable[[Vocabulary], bytes]


FILE_NAMES = ("tokenizer.json", "tokenizer.model")
_KINDS = {
    "gpt2": TokenizerFile("tokenizer.json", _byte_level),
    "gemma4": TokenizerFile("tokenizer.json", _gemma_4),
    "llama": TokenizerFile("tokenizer.model", _sentencepiece),
}


def tokenizer_file(vocabulary: Vocabulary, family: str) -> TokenizerFile:
    kind = str(vocabulary.fields.get("model"))
    if kind not in _KINDS:
        raise _cannot_read(f"tokenizer, {kind:.60}, cannot be read")
    if (kind, family) == ("llama", "phi3"):
        return TokenizerFile("tokenizer.json", _phi_3)
    return _KINDS[kind]
