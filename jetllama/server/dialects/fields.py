"""What becomes of a field that a request has and we do not. Clients change faster than we do.

One that we know would change the answer is refused by name, and so is a misspelling of one of our
own. Any other is ignored, and its name is logged once.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from jetllama.api.params import SamplingParams

logger = logging.getLogger(__name__)
# Each field that is refused, with the values that are taken anyway, since they ask for nothing.
UnsupportedFields = Mapping[str, Collection[Any]]

_EMPTY: Collection[Any] = (False, "", [], {})
_MOST_LOGGED = 1000
_SHORTEST_TO_MISSPELL = 4
_SHORTEST_TO_MISSPELL_TWICE = 9
_LONGEST_TO_COMPARE = 40
_logged: set[tuple[str, str]] = set()

# Fields that cannot change the answer.
HARMLESS = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
    *("include_obfuscation", "prediction", "parsed", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "prompt_cache_breakpoint", "cache_prompt", "cache_control"),
    *("continuous_usage_stats", "generate_summary", "annotations", "provider_specific_fields"),
    "max_tool_calls",  # It counts only calls of hosted tools.
    "verbosity",  # A hint, which no model here takes.
    "speed",
}

# Fields that change an answer in one of our APIs, or at another server. A route has only some of these.
AFFECT_THE_ANSWER: UnsupportedFields = {
    **{each.name: _EMPTY for each in fields(SamplingParams)},
    **dict.fromkeys(["n", "num_beams", "best_of", "length_penalty", "repetition_penalty"], (1,)),
    "skip_special_tokens": (True,),
    "priority": (0,),
    # OpenAI's and Anthropic's.
    **dict.fromkeys(["messages", "prompt", "input", "system", "instructions", "suffix"], _EMPTY),
    **dict.fromkeys(["max_completion_tokens", "max_output_tokens", "stop_sequences"], _EMPTY),
    **dict.fromkeys(["response_format", "output_format", "output_config", "text"], _EMPTY),
    **dict.fromkeys(["reasoning", "reasoning_effort", "thinking", "echo", "top_logprobs"], _EMPTY),
    **dict.fromkeys(["tools", "functions", "audio", "web_search_options", "moderation"], _EMPTY),
    **dict.fromkeys(["conversation", "previous_response_id", "thread", "resumption"], _EMPTY),
    **dict.fromkeys(["mcp_servers", "container", "compaction"], _EMPTY),
    **dict.fromkeys(["function_call", "tool_choice"], ("none", "auto")),
    "modalities": (["text"],),
    # vLLM's, llama.cpp's and others'.
    **dict.fromkeys(["typical_p", "tfs_z", "tfs", "repeat_penalty"], (1,)),
    **dict.fromkeys(["top_a", "mirostat", "dry_multiplier", "xtc_probability"], _EMPTY),
    **dict.fromkeys(["dynatemp_range", "no_repeat_ngram_size", "use_beam_search"], _EMPTY),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "logits_processors", "lora"], _EMPTY),
    **dict.fromkeys(["grammar", "guided_grammar", "guided_json", "guided_regex", "ebnf"], _EMPTY),
    **dict.fromkeys(["guided_choice", "structured_outputs", "structural_tag"], _EMPTY),
    **dict.fromkeys(["documents", "chat_template", "chat_template_kwargs"], _EMPTY),
    **dict.fromkeys(["prompt_embeds", "continue_final_message", "thinking_token_budget"], _EMPTY),
    **dict.fromkeys(["max_new_tokens", "n_predict", "enable_thinking"], ()),
    "top_n_sigma": (0, -1),
}


def unsupported_fields(*names: str) -> UnsupportedFields:
    return dict.fromkeys(names, _EMPTY)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").strip()


def _with_one_letter_less(name: str) -> set[str]:
    return {name, *(name[:at] + name[at + 1 :] for at in range(len(name)))}


@cache
def _by_misspelling(names: frozenset[str]) -> dict[str, str]:
    near: dict[str, str] = {}
    for name in sorted(names):
        plain = _plain(name)
        forms = _with_one_letter_less(plain) if len(plain) >= _SHORTEST_TO_MISSPELL else set()
        if len(plain) >= _SHORTEST_TO_MISSPELL_TWICE:
            forms = {shorter for each in forms for shorter in _with_one_letter_less(each)}
        near |= dict.fromkeys(forms, name)
    return near


def meant_by(name: str, names: frozenset[str]) -> str | None:
    """The one of `names` that differs only in case or hyphens, or by a slip of a letter or two."""
    if len(name) > _LONGEST_TO_COMPARE:
        return None
    plain = _plain(name)
    near = _by_misspelling(names)
    same = (each for each in names if _plain(each) == plain)
    slips = (near[each] for each in sorted(_with_one_letter_less(plain)) if each in near)
    return next(same, None) or next(slips, None)


def note_ignored(what: str, name: object) -> None:
    """`what` is our word for it, such as "field", and `name` is the client's."""
    key = (what, f"{name!a:.60}")
    if key not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(key)
        logger.warning("Requests have the %s %s, which is ignored here", *key)
