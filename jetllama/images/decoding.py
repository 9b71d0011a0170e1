"""Opens an image's file, and gives its pixels as a viewer would show them."""

import io

from PIL import ExifTags, Image, UnidentifiedImageError

from jetllama.errors import ImageError, first_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
MAX_PIXELS = 80_000_000
MAX_SIDE = 32768  # Resizing takes memory in proportion to a side, however thin the image is.
_SIZE_LIMITS = f"the limits are {MAX_PIXELS} pixels, and {MAX_SIDE} on a side"
_TURNS = {  # What makes an image upright, by its EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _damaged(error: Exception) -> ImageError:
    return ImageError(f"is damaged or cut short ({first_line(error)})")


def open_image(data: bytes) -> Image.Image:
    """Reads the header alone."""
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ImageError(
            f"is not a whole file of one of these kinds: {', '.join(FORMATS)}"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has too many pixels; {_SIZE_LIMITS}") from None
    except Exception as error:  # Each of Pillow's readers has errors of its own.
        raise _damaged(error) from None


def check_size(image: Image.Image) -> None:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(f"is {width} by {height} pixels; {_SIZE_LIMITS}")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any of a wrong type."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        return image
    return image if turn is None else image.transpose(turn)


def decode(image: Image.Image) -> Image.Image:
    """The image upright and in RGB, with white behind whatever is transparent."""
    try:
        image.load()
        image = _upright(image)
        if image.mode.startswith("I;16"):  # Pillow would clip these levels, and not scale them.
            image = image.point(lambda level: level / 257)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:
        raise _damaged(error) from None
