"""The tiles in one request's prompt."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from shardctl.broker.core.interfaces import PreparedPrompt
from shardctl.broker.core.pictures.tile_cache import CachedTile, TileCache
from shardctl.shared.protocol.steps import Tile, TileRows


class PlacedTile(NamedTuple):
    """A tile, and the rows of a prompt that stand for it."""

    start: int
    end: int
    tile: Tile
    cached: CachedTile


class PromptPictures:
    """What a request's pictures add to its token ids. Without pictures it adds nothing."""

    def __init__(self, prepared: PreparedPrompt, cache: TileCache) -> None:
        self.tiles = [
            PlacedTile(each.start, each.start + each.rows, each.tile, cache.find(each.digest))
            for each in prepared.tiles
        ]
        self.cache = cache
        self._rope_positions = array("i", prepared.rope_positions)
        # How far the rotation of an answer's token is from its position.
        self._rope_shift = max(self._rope_positions, default=-1) + 1 - len(self._rope_positions) // 3

    @property
    def moves_rope(self) -> bool:
        """Whether any row is rotated otherwise than by its position."""
        return bool(self._rope_positions)

    def rope_positions(self, start: int, end: int) -> "array[int]":
        """Three for each of those rows."""
        positions = self._rope_positions[3 * start : 3 * end]
        for row in range(start + len(positions) // 3, end):
            positions.extend([row + self._rope_shift] * 3)
        return positions

    def put_keys(self, tokens: "array[int]") -> None:
        """Write each tile's key over its placeholders, in the prompt or in a beginning of it."""
        for placed in self.tiles:
            rows = len(tokens[placed.start : placed.end])
            tokens[placed.start : placed.end] = array("i", [placed.cached.key]) * rows

    def around(self, cut: int) -> PlacedTile | None:
        """The tile that a cut before that row would divide."""
        return next((placed for placed in self.tiles if placed.start < cut < placed.end), None)

    def next_to_encode(self, row: int) -> PlacedTile | None:
        """The first tile from that row on whose rows are not yet known."""
        for placed in self.tiles:
            if placed.end > row and placed.cached.hidden is None:
                return placed
        return None

    def rows_between(self, start: int, end: int, first_row: int) -> Iterator[TileRows]:
        """The tiles' part of a span, which begins at `first_row` of its step. They must be encoded."""
        for placed in self.tiles:
            first = max(start, placed.start)
            count = min(end, placed.end) - first
            if count > 0:
                hidden = placed.cached.hidden
                assert hidden is not None
                row_bytes = len(hidden) // (placed.end - placed.start)
                offset = (first - placed.start) * row_bytes
                yield TileRows(first_row + first - start, count, hidden[offset : offset + count * row_bytes])
