"""How the ranks of a tensor-parallel stage divide a size among them."""

from typing import NamedTuple

MAX_RANKS = 16

# Cuts between an MLP's columns fall between the groups of every quantised format, if there are enough of those.
_COLUMN_GROUPS = (128, 32)


class Rank(NamedTuple):
    """One of the workers that compute a stage together. Each holds a slice of every layer."""

    number: int = 0
    ranks: int = 1

    def share(self, total: int, unit: int = 1) -> range:
        """Its part of `total`, in whole units. Later ranks get what does not divide, since rank 0 also samples."""
        units = total // unit
        start = units * self.number // self.ranks * unit
        end = units * (self.number + 1) // self.ranks * unit
        is_last = self.number == self.ranks - 1
        return range(start, total if is_last else end)

    def share_of_columns(self, width: int) -> range:
        """Its part of an MLP's columns."""
        group = next((size for size in _COLUMN_GROUPS if width >= size * self.ranks), 1)
        return self.share(width, group)


# The only rank of a stage that is not tensor-parallel.
WHOLE = Rank()


def max_ranks_for_columns(width: int) -> int:
    return width // min(_COLUMN_GROUPS)
