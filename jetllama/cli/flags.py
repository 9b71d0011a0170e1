"""The flags that several commands share, and their help text."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from jetllama.options import check_options, option
from jetllama.tables import markdown_table

if TYPE_CHECKING:
    from jetllama.scheduler.params import SamplingParams


@dataclass(frozen=True)
class CommonFlags:
    """Every command takes these."""

    config: str | None = option(None, "A YAML file of flags. The command line overrides it.")
    log_level: str = option(
        "info", "The least that is logged.", among=("debug", "info", "warning", "error")
    )
    log_format: str = option("text", "With json, each line is an object.", among=("text", "json"))

    def __post_init__(self) -> None:
        for name in ("log_level", "log_format"):
            object.__setattr__(self, name, getattr(self, name).lower())
        check_options(self)


class _NotGiven(float):
    """A default that can be told from the same number on the command line."""


@dataclass(frozen=True)
class SamplingFlags:
    temperature: float = option(_NotGiven(0), "0 is greedy.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 for all.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that add up to this.")

    def params(self, **more: Any) -> "SamplingParams":
        from jetllama.scheduler.params import SamplingParams

        return SamplingParams(**asdict(self), **more)

    def given(self) -> dict[str, Any]:
        """Those that the user set. With no flag, HTTP's temperature is OpenAI's 1."""
        given: dict[str, Any] = {}
        if not isinstance(self.temperature, _NotGiven):
            given["temperature"] = self.temperature
        if self.top_k != 0:
            given["top_k"] = self.top_k
        if self.top_p != 1:
            given["top_p"] = self.top_p
        return given


@dataclass(frozen=True)
class OutputFlags:
    json: bool = option(False, "Print one JSON object in place of the table.")

    def show(self, report: dict[str, Any], title: str, rows: Sequence[Sequence[str]]) -> None:
        """The first of `rows` is the heading."""
        print(json.dumps(report) if self.json else f"{title}\n\n{markdown_table(rows)}")


def describe(groups: Sequence[type]) -> str:
    lines = []
    for field in (field for group in groups for field in fields(group)):
        default = "" if field.default is None or field.default is False else f"={field.default}"
        among = field.metadata["among"]
        text = field.metadata["help"] + (f" One of: {', '.join(among)}." if among else "")
        lines += [f"  --{field.name}{default}", textwrap.indent(textwrap.fill(text, 90), " " * 6)]
    return "\n".join(lines)
