"""GPT-2's kind of tokenizer, as OPT and GPT-J keep it: vocab.json, with merges.txt beside it."""

from pathlib import Path

import tokenizers

from jetllama.tokenization.json_model import JsonTokenizer
from jetllama.tokenization.settings import TokenizerSettings
from jetllama.util.files import Folder, read_text

_END_OF_TEXT = "<|endoftext|>"  # The BOS and EOS token, unless the settings name others.


def read_merges_tokenizer(path: Path, folder: Folder) -> JsonTokenizer:
    """Builds a tokenizer.json from the folder's vocab.json, merges.txt and settings."""
    settings = TokenizerSettings(folder)
    vocabulary = folder.json(path.name)
    added = [each for each in settings.added_tokens() if each.name not in vocabulary]
    vocabulary |= {each.name: each.token for each in added}
    lines = read_text(folder.require("merges.txt")).split("\n")
    pairs = (line.partition(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, _, right in pairs]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    spaced = bool(settings.values.get("add_prefix_space"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()

    named = dict.fromkeys(["bos_token", "eos_token"], _END_OF_TEXT) | settings.named_tokens()
    specials = {*named.values(), *(each.name for each in settings.added_tokens() if each.special)}
    tokenizer.add_special_tokens(sorted(specials & vocabulary.keys()))
    tokenizer.add_tokens([each.name for each in added if each.name not in specials])
    if settings.values.get("add_bos_token"):
        bos = named["bos_token"]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, vocabulary[bos])]
        )
    return JsonTokenizer(path, source=tokenizer.to_str())
