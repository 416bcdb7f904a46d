"""The pictures of Qwen3.5."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from PIL.Image import Resampling

from shardctl.broker.core.interfaces import PromptTile
from shardctl.broker.pictures.tiling import PictureTokens, Size, Tiling
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower

_MIN_PIXELS = 256 * 256  # as in the published checkpoints


class Qwen35Tiling(Tiling, frozen=True):
    """A picture keeps its size as nearly as it can, and each of its rows is rotated by its place in the picture."""

    tokens = PictureTokens("<|image_pad|>", "<|image_pad|>", before="<|vision_start|>", after="<|vision_end|>")

    cell: int  # the side of the square of pixels that becomes one row
    min_pixels: int
    max_pixels: int

    @classmethod
    def read(cls, processor: Config, vision: Config, tower: Tower) -> Self:
        processor.require_value("do_resize", True)
        cell = tower.patch * tower.merge
        size = Config(processor.section("size"))
        least = processor.get("min_pixels", size.get("shortest_edge", _MIN_PIXELS))
        just_too_many = (tower.max_rows + 1) * cell**2
        most = processor.get("max_pixels", size.get("longest_edge", just_too_many))
        if not cell**2 <= most < just_too_many:
            most = tower.max_rows * cell**2
        return cls(processor.get("resample", Resampling.BICUBIC), cell, least, most)

    def tile_sizes(self, size: Size) -> list[Size]:
        cell = self.cell
        pixels = size.width * size.height
        cells = [round(side / cell) for side in size]
        if math.prod(cells) * cell**2 < self.min_pixels:
            cells = [math.ceil(side * math.sqrt(self.min_pixels / pixels) / cell) for side in size]
        if math.prod(cells) * cell**2 > self.max_pixels:
            cells = [math.floor(side / math.sqrt(pixels / self.max_pixels) / cell) for side in size]
        # A very thin picture is one cell thick, and is squeezed to fit.
        across, down = (min(max(count, 1), self.max_pixels // cell**2) for count in cells)
        return [Size(across * cell, down * cell)]

    def spelling(self, size: Size, rows: str) -> str:
        return rows

    def rope_positions(self, prompt_length: int, tiles: Sequence[PromptTile]) -> bytes:
        positions = np.arange(prompt_length, dtype="<i4").repeat(3).reshape(-1, 3)
        for placed in tiles:
            down, across = placed.tile.height // self.cell, placed.tile.width // self.cell
            end = placed.start + placed.rows
            positions[placed.start : end] = positions[placed.start] + list(np.ndindex(1, down, across))
            positions[end:] -= placed.rows - max(down, across)  # the text goes on from the highest
        return positions.tobytes()
