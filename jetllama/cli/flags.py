"""The flags that several commands share, and their help text."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from jetllama.options import option
from jetllama.tables import markdown_table

if TYPE_CHECKING:
    from jetllama.scheduler.params import SamplingParams


@dataclass(frozen=True)
class SamplingFlags:
    temperature: float = option(0.0, "0 is greedy.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 for all.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that add up to this.")

    def params(self, **more: Any) -> "SamplingParams":
        from jetllama.scheduler.params import SamplingParams

        return SamplingParams(**asdict(self), **more)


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
