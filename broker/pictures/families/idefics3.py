"""The pictures of Idefics3 and SmolVLM."""

import math
from typing import Self

from PIL.Image import Image, Resampling

from shardctl.broker.pictures.tiling import PictureTokens, Size, Tiling
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower

_MAX_SIDE = 4096
_TILES_ALONG = 4  # the longer side, unless the checkpoint says otherwise
_FENCE = "<fake_token_around_image>"


class Idefics3Tiling(Tiling, frozen=True):
    """A picture is stretched over a grid of square tiles. One more tile shows all of it."""

    tokens = PictureTokens(row="<image>", placeholder="<image>")

    side: int  # of a tile
    longest_side: int | None  # to which a picture is scaled first, if it is
    is_split: bool

    @classmethod
    def read(cls, processor: Config, vision: Config, tower: Tower) -> Self:
        side = Config(processor.section("max_image_size")).get("longest_edge", vision.get("image_size", 224))
        size = Config(processor.section("size"))
        size.require_value("height", None)
        return cls(
            resample=processor.get("resample", Resampling.LANCZOS),
            side=side,
            longest_side=size.get("longest_edge", _TILES_ALONG * side) if processor.get("do_resize", True) else None,
            is_split=processor.get("do_image_splitting", True),
        )

    def tile_sizes(self, size: Size) -> list[Size]:
        return [Size(self.side, self.side)] * (math.prod(self._grid(size)) + 1)

    def cut(self, picture: Image) -> list[Image]:
        side = self.side
        size = Size(*picture.size)
        across, down = self._grid(size)
        picture = picture.resize(self._scaled(size), self.resample)
        if across:
            picture = picture.resize((across * side, down * side), self.resample)
        corners = [(column * side, row * side) for row in range(down) for column in range(across)]
        crops = [picture.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*crops, picture.resize((side, side), self.resample)]

    def spelling(self, size: Size, rows: str) -> str:
        across, down = self._grid(size)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{rows}" for column in range(across))
            for row in range(down)
        ]
        whole = f"{_FENCE}<global-img>{rows}{_FENCE}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _scaled(self, size: Size) -> Size:
        if self.longest_side is None:
            return size
        width, height = _with_longer_side(size, self.longest_side)
        size = Size(width, height + height % 2) if size.width >= size.height else Size(width + width % 2, height)
        if max(size) > _MAX_SIDE:
            size = _with_longer_side(size, _MAX_SIDE)
        return Size(max(size.width, 1), max(size.height, 1))

    def _grid(self, size: Size) -> tuple[int, int]:
        """How many tiles there are across and down. None, for a picture that the last tile shows in full detail."""
        size = self._scaled(size)
        if not self.is_split or max(size) <= self.side:
            return 0, 0
        width, height = _with_longer_side(size, math.ceil(max(size) / self.side) * self.side)
        return math.ceil(max(width, 1) / self.side), math.ceil(max(height, 1) / self.side)


def _with_longer_side(size: Size, longer: int) -> Size:
    """A size of the same shape, whose shorter side is rounded down."""
    ratio = size.width / size.height
    return Size(longer, int(longer / ratio)) if size.width >= size.height else Size(int(longer * ratio), longer)
