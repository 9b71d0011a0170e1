"""The flags that several commands share."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jetllama.util.options import check_options, option
from jetllama.util.tables import markdown_table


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


@dataclass(frozen=True)
class SamplingFlags:
    temperature: float | None = option(
        None, "0 is greedy. Default: the checkpoint's; or else 1 over HTTP, and 0 elsewhere."
    )
    top_k: int | None = option(
        None, "Sample from this many of the likeliest tokens; 0 for all. Default: the checkpoint's."
    )
    top_p: float | None = option(
        None, "Sample from the likeliest tokens that add up to this. Default: the checkpoint's."
    )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def check(self, **more: Any) -> None:
        """Refuses a bad value, of these or of `more`, before anything is loaded."""
        from jetllama.api.params import SamplingParams

        SamplingParams(**self.given(), **more)


@dataclass(frozen=True)
class OutputFlags:
    json: bool = option(False, "Print one JSON object in place of the table.")

    def show(self, report: dict[str, Any], title: str, rows: Sequence[Sequence[str]]) -> None:
        """The first of `rows` is the heading."""
        print(json.dumps(report) if self.json else f"{title}\n\n{markdown_table(rows)}")
