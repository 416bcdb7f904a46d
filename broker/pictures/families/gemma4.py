"""The pictures of Gemma 4."""

import math
from typing import Self

from PIL.Image import Resampling

from shardctl.broker.pictures.tiling import PictureTokens, Size, Tiling
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower


class Gemma4Tiling(Tiling, frozen=True):
    """A picture keeps its shape, and is scaled up or down until it has as many rows as are allowed."""

    tokens = PictureTokens(row="<|image|>", placeholder="<|image|>")

    cell: int  # the side of the square of pixels that becomes one row
    max_rows: int

    @classmethod
    def read(cls, processor: Config, vision: Config, tower: Tower) -> Self:
        processor.require_value("do_resize", True)
        return cls(processor.get("resample", Resampling.BICUBIC), tower.patch * tower.merge, tower.max_rows)

    def tile_sizes(self, size: Size) -> list[Size]:
        scale = math.sqrt(self.max_rows * self.cell**2 / (size.width * size.height))
        across, down = (min(max(math.floor(scale * side / self.cell), 1), self.max_rows) for side in size)
        return [Size(across * self.cell, down * self.cell)]

    def spelling(self, size: Size, rows: str) -> str:
        return f"<|image>{rows}<image|>"
