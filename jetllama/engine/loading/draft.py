"""The draft model of `--draft_checkpoint_path`: its config, and whether it suits the target."""

from jetllama.api.config import EngineConfig
from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError
from jetllama.tokenization.tokenizer import Tokenizer

_MIN_ROWS_PER_SEQUENCE = 4  # With fewer sample rows in the target's step, drafting does not pay.


def draft_config(config: EngineConfig, target: Layout, draft: Checkpoint) -> EngineConfig:
    """The draft's config. It takes the target's quantization flags, unless already quantized."""
    sequences = max(1, min(target.sequences, target.sample_rows // _MIN_ROWS_PER_SEQUENCE))
    length = min(target.length, draft.config.max_length)
    pages = max(group.pages for group in target.cache_groups)
    share = pages * target.page_size * sequences // target.sequences
    return EngineConfig(
        config.draft_checkpoint_path,
        dtype=config.dtype,
        quantize_weights=config.quantize_weights or None,
        quantize_type=None if draft.scheme else config.quantize_type,
        quantize_kv_cache=config.quantize_kv_cache,
        batch_size=sequences,
        max_cache_length=length,
        cache_tokens=max(length, share) if share < sequences * length else None,
        kv_offloading_size=0,
        max_images=0,
        max_batch_tokens=config.max_batch_tokens,
        portable_kernels=config.portable_kernels,
        compile_cache_dir=config.compile_cache_dir,
    )


def check_same_vocabulary(target: Tokenizer, draft: Tokenizer) -> None:
    """Refuses another vocabulary. Special tokens may differ, and either may have extra tokens."""
    differing = (
        n for n, (a, b) in enumerate(zip(target.pieces, draft.pieces)) if a != b and a and b
    )
    if (token := next(differing, None)) is not None:
        raise ConfigError(
            f"the draft model has another tokenizer: its token {token} is {draft.pieces[token]!r:.40}, "
            f"and the model's is {target.pieces[token]!r:.40}; give a draft from the same series"
        )
