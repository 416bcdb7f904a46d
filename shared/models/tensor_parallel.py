"""What each rank of a tensor-parallel stage holds of every layer."""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture

MAX_RANKS = 16

# Cuts between MLP columns fall between the groups of every quantised format, if there are enough of those.
_COLUMN_UNITS = (128, 32)


class Slice(NamedTuple):
    """Key-value heads, each with its query heads; columns of the MLP; and rows of the embedding and the head."""

    kv_heads: range
    mlp: range
    vocabulary: range

    def architecture(self, whole: Architecture) -> Architecture:
        """By itself, a slice is a narrower model."""
        kv_heads, group = len(self.kv_heads), whole.heads // whole.kv_heads
        return replace(
            whole, kv_heads=kv_heads, heads=kv_heads * group, mlp=len(self.mlp), vocabulary=len(self.vocabulary)
        )


def most_ranks(a: Architecture) -> int:
    return max(min(a.kv_heads, a.mlp // _COLUMN_UNITS[-1], MAX_RANKS), 1)


@lru_cache(maxsize=256)
def slice_of(a: Architecture, rank: int, ranks: int) -> Slice:
    """Where they do not divide, later ranks get more: rank 0 also samples."""

    def share(total: int, unit: int = 1) -> range:
        start, end = (total // unit * each // ranks * unit for each in (rank, rank + 1))
        return range(start, total if rank == ranks - 1 else end)

    unit = next((unit for unit in _COLUMN_UNITS if a.mlp >= unit * ranks), 1)
    return Slice(share(a.kv_heads), share(a.mlp, unit), share(a.vocabulary))
