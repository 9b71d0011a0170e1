"""How an image is written in a prompt, for each `Vision.prompt_format`."""

from collections.abc import Callable
from typing import NamedTuple

from jetllama.images.tiling import Grid


class PromptFormat(NamedTuple):
    in_template: str  # What the model's chat template writes for an image.
    write: Callable[[Grid, str], str]  # What replaces that, given one tile's placeholders.


def _write_idefics3(grid: Grid, tile: str) -> str:
    fence = "<fake_token_around_image>"
    lines = [
        "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
        for row in range(grid.rows)
    ]
    whole = f"{fence}<global-img>{tile}{fence}"
    return "\n".join([*lines, "", whole]) if lines else whole


def _write_gemma3(grid: Grid, tile: str) -> str:
    return f"\n\n<start_of_image>{tile}<end_of_image>\n\n"


PROMPT_FORMATS = {
    "idefics3": PromptFormat("<image>", _write_idefics3),
    "gemma3": PromptFormat("<start_of_image>", _write_gemma3),
}
