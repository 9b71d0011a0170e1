"""Which images are encoded on the device, and where a chunk of a prompt with images may end."""

from collections import OrderedDict

from jetllama.scheduler.sequence import TokenSequence
from jetllama.step import FIRST_TILE_ROW, EncodeTile, Step


def _tokens_to_tile_end(sequence: TokenSequence, count: int) -> int:
    """Lengthens a chunk that would end inside a tile, whose tokens may all need to see each other."""
    end = sequence.computed + count
    inside = (tile.end for tile in sequence.tiles if tile.start < end < tile.end)
    return next(inside, end) - sequence.computed


def shortest_chunk(sequence: TokenSequence) -> int:
    """The tokens for which it must have pages in order to go on.

    A tile gets none until the prefix is back from the host, or it would take those kept for that.
    """
    return 1 if sequence.restores else _tokens_to_tile_end(sequence, 1)


def fit_chunk(sequence: TokenSequence, count: int, room: int, one_tile: bool) -> int:
    """A length near `count`, and at most `room`, for a chunk that leaves no tile unfinished."""
    tiles = sequence.tiles_between(sequence.computed, sequence.computed + count)
    if one_tile and len(tiles) > 1:
        count, tiles = tiles[1].start - sequence.computed, tiles[:1]
    longer = _tokens_to_tile_end(sequence, count)
    if longer <= room:
        return longer
    return max(tiles[-1].start - sequence.computed, 0) if tiles else 0


class TileSlots:
    """The least recently used tile is replaced. Steps run in order, so nobody need hold a slot."""

    def __init__(self, count: int) -> None:
        """There must be more slots than one step can use."""
        self._count = count
        self._slots: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()  # By salt and digest.

    def fill_in(self, step: Step, sequence: TokenSequence) -> int:
        """Puts rows of tiles into the step's last span. Returns how many tiles must be encoded."""
        span, encoded = step.spans[-1], 0
        first, tokens = span.length - len(span.tokens), list(span.tokens)
        for tile in sequence.tiles_between(first, span.length):
            key = sequence.salt, tile.digest
            if key not in self._slots:
                self._slots[key] = self._free_slot()
                step.preparations.append(EncodeTile(self._slots[key], tile.pixels))
                encoded += 1
            self._slots.move_to_end(key)
            first_row = FIRST_TILE_ROW + self._slots[key] * (tile.end - tile.start)
            for position in range(max(tile.start, first), tile.end):
                tokens[position - first] = first_row + position - tile.start
            step.has_images = True
        step.spans[-1] = span._replace(tokens=tokens)
        return encoded

    def _free_slot(self) -> int:
        if len(self._slots) < self._count:
            return len(self._slots)
        _, oldest = self._slots.popitem(last=False)
        return oldest

    def forget(self) -> None:
        self._slots.clear()
