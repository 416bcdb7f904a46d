"""What a family must say of its pictures: how they become tiles, and how a prompt spells them."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from msgspec import Struct
from PIL.Image import Image, Resampling

from shardctl.broker.core.interfaces import PromptTile
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower


class Size(NamedTuple):
    """Of a picture or a tile, in pixels and in Pillow's order."""

    width: int
    height: int


class PictureTokens(NamedTuple):
    """The control tokens with which a family's prompts hold pictures."""

    row: str  # stands for one row of a tile
    placeholder: str  # stands for a whole picture, until `Tiling.spelling` takes its place
    before: str = ""  # what a chat template writes round the placeholder
    after: str = ""

    @property
    def in_chat(self) -> str:
        return self.before + self.placeholder + self.after


class Tiling(Struct, frozen=True, tag=True):
    """One family's rules, with one checkpoint's settings. Its processor in transformers is their specification.

    A picture has as many rows when it is turned on its side.
    """

    tokens: ClassVar[PictureTokens]

    resample: Resampling

    @classmethod
    def read(cls, processor: Config, vision: Config, tower: Tower) -> Self:
        """From the settings of the image processor, of which a GGUF file has few, and the `vision_config`."""
        raise NotImplementedError

    def tile_sizes(self, size: Size) -> list[Size]:
        raise NotImplementedError

    def cut(self, picture: Image) -> list[Image]:
        """Most families make one tile, of the whole picture."""
        [size] = self.tile_sizes(Size(*picture.size))
        return [picture.resize(size, self.resample)]

    def spelling(self, size: Size, rows: str) -> str:
        """The text for a picture of that size. `rows` is the text for the rows of one of its tiles."""
        raise NotImplementedError

    def rope_positions(self, prompt_length: int, tiles: Sequence[PromptTile]) -> bytes:
        """As in `PreparedPrompt`. In most families, rows are numbered like tokens."""
        return b""
