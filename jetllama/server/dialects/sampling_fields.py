"""Gives request bodies the fields of `SamplingParams`, so that a new option needs no work here."""

import typing
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import pydantic

from jetllama.api.params import SamplingParams
from jetllama.server.dialects.bodies import LenientInt, RequestBody
from jetllama.server.dialects.fields import AFFECT_THE_ANSWER

SAMPLING_FIELDS = {entry.name: entry for entry in fields(SamplingParams)}


class SamplingBody(RequestBody):
    """Only types are checked here. `SamplingParams` owns the ranges and the defaults."""

    unsupported = AFFECT_THE_ANSWER

    def sampling_over(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments for `SamplingParams`: the options that were sent, and otherwise `defaults`."""
        sent = {
            name: getattr(self, name) for name in self.model_fields_set & SAMPLING_FIELDS.keys()
        }
        is_beam_search = sent.get("num_beams", 1) > 1  # A search does not sample.
        return sent if is_beam_search else {**defaults, **sent}


def sampling_body(name: str, options: Iterable[str]) -> type[SamplingBody]:
    """A base class for a body that takes these options. Each is optional."""
    declared: dict[str, Any] = {}
    for entry in map(SAMPLING_FIELDS.__getitem__, options):
        kind: Any = LenientInt if int in (entry.type, *typing.get_args(entry.type)) else entry.type
        declared[entry.name] = (
            kind | None,
            pydantic.Field(None, description=entry.metadata["help"]),
        )
    return pydantic.create_model(name, __base__=SamplingBody, **declared)


# The few options that the Responses and Messages APIs both take.
BasicSampling = sampling_body(
    "BasicSampling", ["temperature", "top_p", "top_k", "seed", "cache_salt", "priority"]
)
