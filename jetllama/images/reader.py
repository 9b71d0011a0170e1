"""Reads a conversation's images within the limits, and remembers those that it has read."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from hashlib import blake2b
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image

from jetllama.errors import ImageError, Param, RequestError, flag
from jetllama.images import decoding, sources, tiling
from jetllama.vision import Pixels, Vision

ImageSource = str | bytes | Image.Image  # A string is a URL.
MAX_BYTES_IN_ALL = 64 << 20
MAX_PIXELS_IN_ALL = 1_000_000_000
_CACHE_BYTES = 256 << 20
_LARGE_PIXELS = 16_000_000  # Larger images are decoded one at a time, which bounds memory.


class TiledImage(NamedTuple):
    grid: tiling.Grid
    tiles: list[Pixels]
    digests: list[bytes]

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)


class _Opened(NamedTuple):
    image: Image.Image  # Only its header has been read.
    data: bytes  # Its file, if it came as one.


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


class ImageReader:
    """Any thread may use it."""

    def __init__(self, vision: Vision, max_images: int, allowed_hosts: Collection[str]) -> None:
        self._vision = vision
        self._max_images = max_images
        self._allowed_hosts = allowed_hosts
        self._cache: LRUCache[tuple[str, bytes], TiledImage] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda image: min(image.nbytes, _CACHE_BYTES)
        )
        self._cache_lock = threading.Lock()
        self._large_lock = threading.Lock()

    def read(
        self, images: Sequence[ImageSource], tenant: str, check_tokens: Callable[[int], None]
    ) -> list[TiledImage | ImageError]:
        """Each image, or what is wrong with it. None is decoded unless all are within the limits."""
        opened = self._open_all(images)
        sizes = [each.image.size for each in opened if isinstance(each, _Opened)]
        if sum(width * height for width, height in sizes) > MAX_PIXELS_IN_ALL:
            raise RequestError(Param("messages"), f"has over {MAX_PIXELS_IN_ALL} pixels of images")
        tiles = sum(tiling.grid_for(size, self._vision).tiles for size in sizes)
        check_tokens(tiles * self._vision.tile_tokens)
        results: list[TiledImage | ImageError] = []
        while opened:  # Popping frees each image's pixels once it is cut.
            each = opened.pop(0)
            try:
                results.append(self._tiled(each, tenant) if isinstance(each, _Opened) else each)
            except ImageError as error:
                results.append(ImageError(*error.args))  # Without the frames that hold the pixels.
        return results

    def _open_all(self, images: Sequence[ImageSource]) -> list[_Opened | ImageError]:
        if len(images) > self._max_images:
            raise RequestError(
                Param("messages"),
                f"has {len(images)} images, past {flag('max_images', self._max_images)}",
            )
        deadline = time.monotonic() + sources.FETCH_SECONDS
        opened: list[_Opened | ImageError] = []
        size = 0
        for source in images:
            try:
                opened.append(each := self._open(source, deadline))
                size += len(each.data)
            except ImageError as error:
                opened.append(ImageError(*error.args))
            if size > MAX_BYTES_IN_ALL:
                raise RequestError(
                    Param("messages"), f"has over {MAX_BYTES_IN_ALL} bytes of images"
                )
        return opened

    def _open(self, source: ImageSource, deadline: float) -> _Opened:
        if isinstance(source, str):
            source = sources.read_url(source, self._allowed_hosts, deadline)
        if isinstance(source, bytes):
            sources.check_bytes(len(source))
            opened = _Opened(decoding.open_image(source), source)
        else:
            opened = _Opened(source, b"")
        decoding.check_size(opened.image)
        return opened

    def _tiled(self, opened: _Opened, tenant: str) -> TiledImage:
        """A chat sends its images again with every turn. Tenants must not learn of each other's."""
        if not opened.data:
            return self._decode(opened.image)
        key = tenant, _digest(opened.data)
        with self._cache_lock:
            known = self._cache.get(key)
        tiled = known or self._decode(opened.image)
        with self._cache_lock:
            self._cache[key] = tiled
        return tiled

    def _decode(self, image: Image.Image) -> TiledImage:
        with self._large_lock if image.width * image.height > _LARGE_PIXELS else nullcontext():
            upright = decoding.decode(image)
            tiles = tiling.cut(upright, self._vision)
        grid = tiling.grid_for(upright.size, self._vision)
        return TiledImage(grid, tiles, [_digest(tile.tobytes()) for tile in tiles])
