"""The pictures of Gemma 3."""

from typing import Self

from PIL.Image import Resampling

from shardctl.broker.pictures.tiling import PictureTokens, Size, Tiling
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower


class Gemma3Tiling(Tiling, frozen=True):
    """Every picture is stretched to one square. As in transformers, a checkpoint cannot turn on pan and scan."""

    tokens = PictureTokens(row="<image_soft_token>", placeholder="<start_of_image>")

    side: int

    @classmethod
    def read(cls, processor: Config, vision: Config, tower: Tower) -> Self:
        processor.require_value("do_resize", True)
        return cls(processor.get("resample", Resampling.BILINEAR), side=vision.get("image_size", 224))

    def tile_sizes(self, size: Size) -> list[Size]:
        return [Size(self.side, self.side)]

    def spelling(self, size: Size, rows: str) -> str:
        return f"\n\n<start_of_image>{rows}<end_of_image>\n\n"
