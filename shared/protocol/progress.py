"""How far the loading of a shard has come."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Progress(Struct, frozen=True):
    """A loading shard's phase, and how much of that is done."""

    phase: Literal["linking", "checking", "downloading", "loading", "compiling"]
    done: int  # kernels while compiling, ranks while linking, and otherwise bytes
    total: int


OnProgress = Callable[[Progress], None]
