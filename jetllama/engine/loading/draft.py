"""The draft model of `--draft_checkpoint_path`: its flags, and whether it suits the large one."""

from jetllama.api.config import EngineConfig
from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError
from jetllama.tokenization.tokenizer import Tokenizer

_ROWS_PER_SEQUENCE = 4  # With fewer for each, in the large model's step, drafting does not pay.


def draft_config(config: EngineConfig, large: Layout, draft: Checkpoint) -> EngineConfig:
    """It is quantized as the large model is asked to be, unless it is stored so already."""
    sequences = max(1, min(large.sequences, large.sample_rows // _ROWS_PER_SEQUENCE))
    length = min(large.length, draft.config.max_length)
    share = large.pages * large.page_size * sequences // large.sequences
    return EngineConfig(
        config.draft_checkpoint_path,
        dtype=config.dtype,
        quantize_weights=config.quantize_weights or None,
        quantize_type=None if draft.scheme else config.quantize_type,
        quantize_kv_cache=config.quantize_kv_cache,
        batch_size=sequences,
        max_cache_length=length,
        cache_tokens=max(length, share),
        max_batch_tokens=config.max_batch_tokens,
        portable_kernels=config.portable_kernels,
        compile_cache_dir=config.compile_cache_dir,
    )


def check_same_vocabulary(large: Tokenizer, draft: Tokenizer) -> None:
    """Special tokens may have other names, and one of the two may add some at the end."""
    differing = (
        n for n, (a, b) in enumerate(zip(large.pieces, draft.pieces)) if a != b and a and b
    )
    if (token := next(differing, None)) is not None:
        raise ConfigError(
            f"the draft model has another tokenizer: its token {token} is {draft.pieces[token]!r:.40}, "
            f"and the model's is {large.pieces[token]!r:.40}; give a draft from the same series"
        )
