"""A message's content: its parts become one string, in which a mark stands for each image.

So whatever rewrites turns for a template need not know of images. The marks cannot be guessed.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL.Image import Image

from jetllama.errors import Param, RequestError, UnsupportedError
from jetllama.images.reader import ImageSource

_SECRET = secrets.token_hex(16)
IMAGE_MARK = re.compile(rf"{_SECRET}(\d+);")  # Its group is an index into `Conversation.images`.


class AttachedImage(NamedTuple):
    source: ImageSource
    in_result: bool  # Whether a tool gave it.


def malformed(what: str) -> RequestError:
    return RequestError(f"each {what}", field="messages")


def image_part(url: object) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def left_out_note(what: str, reason: str) -> str:
    """Stands for a part of a tool's result that the model cannot be shown.

    An agent cannot take a result back, so a refusal would end its conversation for good.
    """
    return f"[{what} was left out here, since {reason}.]"


def unreadable_part_note(kind: str) -> str:
    what = "An image" if "image" in kind else f"A part of type {kind[:60]}"
    return left_out_note(what, "this model cannot read it")


def _image_of(part: object) -> ImageSource | None:
    """Takes OpenAI's spelling, and those of `transformers` and vLLM."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return url
        case {"type": "image", "url": str(url)}:
            return url
        case {"type": "image", "image": str() | bytes() | Image() as given}:
            return given
        case {"type": "image_pil", "image_pil": Image() as image}:
            return image
    return None


def _text_of(part: object, role: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text" and role == "tool":
            return unreadable_part_note(kind)
        case {"type": "image_url" | "image" | "image_pil" as kind}:
            raise RequestError(Param("messages"), f"has a part of type {kind} with no image in it")
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedError(
                Param("messages"),
                f"has a part of type {kind[:60]}; only text and images are supported",
            )
    raise malformed("part of a message needs a `type` and a `text`")


def join_parts(parts: Sequence[object], role: str, images: list[AttachedImage]) -> str:
    """A line break goes between two texts. The parts' images are added to `images`."""
    pieces: list[str] = []
    follows_text = False
    for part in parts:
        source = _image_of(part)
        if source is None:
            pieces += ["\n" if follows_text else "", _text_of(part, role)]
        else:
            pieces.append(f"{_SECRET}{len(images)};")
            images.append(AttachedImage(source, in_result=role == "tool"))
        follows_text = source is None
    return "".join(pieces)


def as_parts(content: str) -> list[dict[str, str]]:
    """The content as a template takes it. Each image's part is followed by its mark, as text."""
    parts = []
    for index, piece in enumerate(IMAGE_MARK.split(content)):
        if index % 2:
            parts += [{"type": "image"}, text_part(f"{_SECRET}{piece};")]
        elif piece:
            parts.append(text_part(piece))
    return parts or [text_part("")]
