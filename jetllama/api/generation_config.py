"""The sampling that a checkpoint's makers suggest, in its generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from jetllama.api.params import SamplingParams
from jetllama.errors import RequestError

logger = logging.getLogger(__name__)
_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def suggested_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns arguments for `SamplingParams`. A value that it would refuse is left out."""
    suggested: dict[str, Any] = {"temperature": 1.0} if config.get("do_sample") else {}
    for name in _NAMES:
        if config.get(name) is None:
            continue
        try:
            SamplingParams(**{name: config[name]})
        except RequestError as error:
            logger.warning("A value in generation_config.json is ignored: %s", error)
        else:
            suggested[name] = config[name]
    return suggested | {"temperature": 0.0} if config.get("do_sample") is False else suggested
