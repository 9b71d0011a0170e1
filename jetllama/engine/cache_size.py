"""How long sequences may be, and how large the KV cache is, as the config asks or by default."""

from dataclasses import replace

from jetllama.api.config import EngineConfig
from jetllama.cache_groups import CacheSizer
from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.util.arrays import ceil_div

# By default the KV cache has this many tokens per sequence in the batch, and one sequence may use
# the whole cache. A small batch gets as much as the default batch, so that long prompts still fit.
_TOKENS_PER_SEQUENCE = 4096
_MIN_DEFAULT_CACHE_TOKENS = EngineConfig.batch_size * _TOKENS_PER_SEQUENCE
_LONGEST_WHOLE_TEXT = 8192  # By default, for a model that must run a text in one step.
_OUTPUT_HEADROOM = 1024  # Tokens allowed for the answer to the longest prompt.


def _cache_tokens_per_sequence(config: EngineConfig, model: ModelConfig) -> int:
    share = max(_TOKENS_PER_SEQUENCE, (config.context_length or 0) + _OUTPUT_HEADROOM)
    return min(share, model.max_length)


def with_default_length(config: EngineConfig, model: ModelConfig) -> EngineConfig:
    """Defaults `max_cache_length` to a length that all sequences can reach at once."""
    length = config.max_cache_length or _cache_tokens_per_sequence(config, model)
    return replace(config, max_cache_length=length)


def _default_cache_tokens(config: EngineConfig, model: ModelConfig) -> int:
    shares = config.batch_size * _cache_tokens_per_sequence(config, model)
    return max(shares, _MIN_DEFAULT_CACHE_TOKENS)


def longest_sequence(config: EngineConfig, model: ModelConfig, sizer: CacheSizer) -> int:
    """By default it is as long as the cache allows. `sizer` is for the model's own limit."""
    length = config.max_cache_length
    if length is None and model.pooling:
        most = _LONGEST_WHOLE_TEXT if model.runs_whole else _MIN_DEFAULT_CACHE_TOKENS
        length = min(
            model.pooling.max_length or model.max_length, config.cache_tokens or most, most
        )
    if length is None:
        tokens = config.cache_tokens or _default_cache_tokens(config, model)
        with_windows = sizer.longest_sequence(tokens // sizer.page_size, config.batch_size)
        length = max(min(model.max_length, tokens), with_windows, 2)
    if length > model.max_length:
        raise ConfigError(
            f"{flag('max_cache_length', length)} is past the model's limit; use "
            f"{model.max_length} or less"
        )
    if (config.context_length or 0) > length:
        raise ConfigError(
            f"{flag('context_length', config.context_length)} is more than "
            f"{flag('max_cache_length', length)}; lower the first or raise the second"
        )
    return length


def cache_budget(config: EngineConfig, model: ModelConfig, sizer: CacheSizer) -> int:
    """The `Layout.pages` that the config asks for."""
    if config.cache_tokens is None:
        whole = sizer.budget_for(config.batch_size)
        default = ceil_div(_default_cache_tokens(config, model), sizer.page_size)
        return whole if config.max_cache_length else min(whole, default)
    least = min(sizer.least_budget * sizer.page_size, sizer.length)
    if config.cache_tokens < least:
        raise ConfigError(f"{flag('cache_tokens')} cannot hold one sequence; use {least} or more")
    return ceil_div(config.cache_tokens, sizer.page_size)
