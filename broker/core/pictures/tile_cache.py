"""What a model's vision tower has made of the tiles that it was given."""

import itertools
from dataclasses import dataclass

_MAX_BYTES = 256_000_000
_MAX_TILES = 16_384


@dataclass(eq=False, slots=True)
class CachedTile:
    """One tile, shared by all the requests that have it."""

    digest: bytes
    key: int  # stands for each of its rows in the prefix cache; negative, so that it is no token, and never used twice
    hidden: bytes | None = None  # its rows as float32, once it is encoded


class TileCache:
    """The latest tiles of one model. The broker holds it, so a tile is not encoded again when a worker is lost."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, CachedTile] = {}  # least recently used first
        self._keys = itertools.count(-1, -1)

    def find(self, digest: bytes) -> CachedTile:
        """An unknown tile is added, without its rows."""
        tile = self._by_digest.pop(digest, None) or CachedTile(digest, next(self._keys))
        self._by_digest[digest] = tile
        if len(self._by_digest) > _MAX_TILES:
            del self._by_digest[next(iter(self._by_digest))]
        return tile

    def store(self, tile: CachedTile, hidden: bytes) -> None:
        """Keep a tile's rows. Old tiles lose theirs, but keep their keys, by which the prefix cache may spare them."""
        tile.hidden = hidden
        room = _MAX_BYTES
        for held in reversed(list(self._by_digest.values())):
            room -= len(held.hidden or b"")
            if room < 0 and held.hidden:
                # A new entry, since a running request may still need the rows of this one.
                self._by_digest[held.digest] = CachedTile(held.digest, held.key)
