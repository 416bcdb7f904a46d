"""A LoRA adapter as it is served."""

from msgspec import Struct


class Adapter(Struct, frozen=True):
    """A pinned adapter in PEFT's format, which adds a low-rank product to some matrices of each layer."""

    location: str  # a Hub id, or the path of a folder
    version: str
    is_folder: bool
