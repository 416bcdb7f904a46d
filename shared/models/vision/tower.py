"""The part of a multimodal model that turns a picture into rows of hidden state."""

from msgspec import Struct


class Tower(Struct, frozen=True, omit_defaults=True):
    """A vision encoder with its projector. It encodes one *tile* at a time: a resized picture, or a crop of one."""

    kind: str  # `idefics3`, `gemma3`, `gemma4` or `qwen3_5`
    patch: int  # the side of a patch, in pixels
    merge: int  # a square of patches with this side becomes one row
    max_rows: int  # of one tile
    is_bidirectional: bool = False  # in the language model, the rows of a tile all see each other

    def rows(self, height: int, width: int) -> int:
        """How many a tile of that size becomes."""
        side = self.patch * self.merge
        return (height // side) * (width // side)

    def multiply_adds(self, height: int, width: int) -> int:
        """To encode a tile of that size."""
        raise NotImplementedError

    @property
    def memory_bytes(self) -> int:
        """Its weights, and the activations of its largest tile."""
        raise NotImplementedError
