"""A LoRA adapter as it is served."""

from msgspec import Struct

# An engine that can serve one declares this among its blocks.
ADAPTER = "adapter"


class Adapter(Struct, frozen=True):
    """A pinned adapter in PEFT's format, which adds a low-rank product to some matrices of each layer."""

    location: str  # a Hub id, or the path of a folder
    version: str
    is_folder: bool
    layer_bytes: tuple[int, ...]  # for each layer of the model; a tensor-parallel rank takes at most as many
