"""What an engine's own options add to every request."""

import random
import secrets
from dataclasses import replace

from jetllama.api.config import EngineConfig
from jetllama.api.params import SamplingParams
from jetllama.chat.conversation import Conversation


class RequestDefaults:
    def __init__(self, config: EngineConfig) -> None:
        self._template_values = config.template_values()
        self._shares_prefixes = config.enable_prefix_caching
        self._seeds = None if config.default_seed is None else random.Random(config.default_seed)

    def for_params(self, params: SamplingParams) -> SamplingParams:
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(63))
        return params if self._shares_prefixes else replace(params, cache_salt=secrets.token_hex())

    def for_conversation(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation, template_values={**self._template_values, **conversation.template_values}
        )
