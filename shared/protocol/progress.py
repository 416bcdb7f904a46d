"""How far the loading of a shard has come."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Progress(Struct, frozen=True):
    """`done` and `total` count kernels while compiling, and otherwise bytes."""

    phase: Literal["linking", "checking", "downloading", "loading", "compiling"]
    done: int
    total: int


OnProgress = Callable[[Progress], None]
