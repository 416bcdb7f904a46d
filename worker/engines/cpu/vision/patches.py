"""How a tile is cut into patches."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.vision.tower import CHANNELS, Tower
from shardctl.shared.protocol.steps import Tile


class PatchGrid(NamedTuple):
    """The patches of a tile. They are taken square by square, so those that become one row are neighbours."""

    height: int  # in patches
    width: int
    y: NDArray[np.int64]  # of each patch
    x: NDArray[np.int64]

    @classmethod
    def of(cls, tile: Tile, tower: Tower) -> Self:
        """Pixels that fill no whole square are left out. Raises for a tile that the tower cannot take."""
        if len(tile.pixels) != CHANNELS * tile.height * tile.width:
            raise ValueError(f"A tile of {tile.width} by {tile.height} pixels came with {len(tile.pixels)} bytes.")
        if not 0 < (rows := tower.rows(tile.height, tile.width)) <= tower.max_rows:
            raise ValueError(
                f"A tile of {tile.width} by {tile.height} pixels has {rows} rows, not 1 to {tower.max_rows}."
            )
        merge = tower.merge
        down = tile.height // (tower.patch * merge)
        across = tile.width // (tower.patch * merge)
        square_y, square_x, inner_y, inner_x = np.indices((down, across, merge, merge), np.int64).reshape(4, -1)
        return cls(down * merge, across * merge, square_y * merge + inner_y, square_x * merge + inner_x)

    def cut(self, tile: Tile, tower: Tower) -> NDArray[np.float32]:
        """A row for each patch: its pixels, as the image processor would have rescaled and normalised them."""
        patch = tower.patch
        picture = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, CHANNELS)
        covered = picture[: self.height * patch, : self.width * patch]
        patches = covered.reshape(self.height, patch, self.width, patch, CHANNELS)[self.y, :, self.x]
        values: NDArray[Any] = patches.reshape(len(patches), -1).astype(np.float32)
        values *= np.tile(np.array(tower.pixel_scale, np.float32), patch**2)
        values += np.tile(np.array(tower.pixel_offset, np.float32), patch**2)
        return values
