"""Turns vLLM's options into ours, by the table."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from jetllama.api.config import EngineConfig
from jetllama.api.vllm.table import BY_NAME
from jetllama.api.vllm.values import Default, Options
from jetllama.errors import ConfigError, flag

logger = logging.getLogger(__name__)


class Translation(NamedTuple):
    options: Options
    defaults: Options  # For what `options` leaves out.
    ignored: list[str]  # The names of vLLM's options that have no effect.


def _spelt(name: str) -> str:
    """As vLLM's manual has it."""
    spelt = flag(name)
    return spelt.replace("_", "-") if spelt.startswith("--") else spelt


def translate(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Translation:
    """Adds vLLM's options to ours. Two that give one setting different values are refused.

    One of vLLM's that is None is not set.
    """
    options, defaults, ignored = dict(ours), {}, []
    set_by = {name: flag(name) for name in ours}
    for name, given in theirs.items():
        if given is None:
            continue
        try:
            meaning = BY_NAME[name].translate(given)
        except ValueError as error:
            raise ConfigError(f"{_spelt(name)} {error}") from None
        if not meaning:
            ignored.append(name)
        for setting, value in meaning.items():
            if isinstance(value, Default):
                defaults[setting] = value.value
            elif options.setdefault(setting, value) != value:
                raise ConfigError(f"{_spelt(name)} contradicts {set_by[setting]}; drop one")
            set_by.setdefault(setting, _spelt(name))
    return Translation(options, defaults, ignored)


def apply(translation: Translation) -> Options:
    """Sets the environment's variables, says what has no effect, and returns the other options."""
    if translation.ignored:
        names = ", ".join(map(_spelt, translation.ignored))
        logger.warning("These vLLM options have no effect here: %s", names)
    os.environ.update(
        {name: value for name, value in translation.options.items() if name.isupper()}
    )
    options = translation.defaults | translation.options
    return {name: value for name, value in options.items() if not name.isupper()}


def engine_config(keywords: Mapping[str, Any]) -> EngineConfig:
    """The config for the keywords of `LLM`, which may be ours or vLLM's."""
    theirs = {name: value for name, value in keywords.items() if name in BY_NAME}
    ours = {name: value for name, value in keywords.items() if name not in BY_NAME}
    known = {each.name for each in fields(EngineConfig)}
    for name, value in theirs.items():
        settings = translate({name: value}, {}).options
        if any(each not in known and not each.isupper() for each in settings):
            raise ConfigError(f"{name} applies only to a server")
    return EngineConfig(**apply(translate(theirs, ours)))
