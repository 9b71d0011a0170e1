"""Puts a conversation's images into its prompt."""

import re
from collections.abc import Sequence

from jetllama.chat.content import IMAGE_MARK, left_out_note
from jetllama.chat.conversation import Conversation
from jetllama.chat.templates import RenderedChat, render_and_encode
from jetllama.errors import ImageError, Param, RequestError, UnsupportedError
from jetllama.images.prompt_formats import PROMPT_FORMATS
from jetllama.images.reader import TiledImage
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.vision import Tile, Vision


def without_images(conversation: Conversation) -> Conversation:
    """The conversation for a model that reads only text."""
    if not all(image.in_result for image in conversation.images):
        raise UnsupportedError(Param("messages"), "has an image, and this model reads only text")
    note = left_out_note("An image", "this model reads only text")
    return conversation.with_notes(dict.fromkeys(range(len(conversation.images)), note))


def _notes_for_faults(
    conversation: Conversation, images: Sequence[TiledImage | ImageError]
) -> dict[int, str]:
    notes = {}
    for index, image in enumerate(images):
        if isinstance(image, ImageError):
            if not conversation.images[index].in_result:
                raise RequestError(
                    f"image {index + 1} of", Param("messages"), str(image), field="messages"
                )
            notes[index] = left_out_note("An image", f"it {image}")
    return notes


def _place_tiles(ids: list[int], images: Sequence[TiledImage], vision: Vision) -> tuple[Tile, ...]:
    tiles = [tile for image in images for tile in zip(image.digests, image.tiles)]
    size = vision.tile_tokens
    places = [position for position, token in enumerate(ids) if token == vision.placeholder]
    if len(places) != size * len(tiles):
        raise RequestError(
            f"the prompt has {len(places)} tokens for images, and its images take {size * len(tiles)}; "
            "the tokenizer or the chat template is not this model's own"
        )
    return tuple(Tile(start, start + size, *tile) for start, tile in zip(places[::size], tiles))


def render_with_images(
    tokenizer: Tokenizer,
    vision: Vision,
    conversation: Conversation,
    images: Sequence[TiledImage | ImageError],
) -> tuple[RenderedChat, tuple[Tile, ...]]:
    """`images` are what became of each of the conversation's."""
    notes = _notes_for_faults(conversation, images)
    read = {index: each for index, each in enumerate(images) if isinstance(each, TiledImage)}
    prompt_format = PROMPT_FORMATS[vision.prompt_format]
    placeholders = tokenizer.display_text(vision.placeholder) * vision.tile_tokens
    marked = re.compile(f"(?:{re.escape(prompt_format.in_template)})?{IMAGE_MARK.pattern}")

    def write(mark: re.Match[str]) -> str:
        return prompt_format.write(read[int(mark[1])].grid, placeholders)

    chat = render_and_encode(
        tokenizer, conversation.with_notes(notes), lambda text: marked.sub(write, text)
    )
    shown = list(map(int, IMAGE_MARK.findall(chat.text)))  # Tool results may have been reordered.
    if read.keys() - shown:
        raise RequestError(Param("messages"), "has an image where the chat template shows none")
    return chat, _place_tiles(chat.ids, [read[index] for index in shown], vision)
