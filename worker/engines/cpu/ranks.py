"""The points in a step at which the ranks of a tensor-parallel stage put their results together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.cpu.formats import Rows


class AllReduce(NamedTuple):
    """The point in a step at which every rank's rows are added up.

    They are added in the order of the ranks, so that every one of them has the same bits.
    """

    source: Rows  # this rank's term of the sum
    target: Rows
    accumulate: bool  # whether the sum is added to the target, or replaces it

    def run(self, communicator: Communicator, rows: int) -> None:
        own = self.source.data.array[:rows].ravel()
        target = self.target.data.array[:rows].ravel()
        parts = communicator.exchange(own.data.cast("B"))
        first, second, *others = (np.frombuffer(part, np.float32) for part in parts)
        total = first + second
        for other in others:
            total += other
        if self.accumulate:
            target += total
        else:
            target[:] = total


def gather_logits(communicator: Communicator, own: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each rank has a share of the vocabulary. Rank 0 gets the whole, and the others keep theirs."""
    parts = communicator.gather(own.data.cast("B"))
    if not parts:
        return own
    return np.hstack([np.frombuffer(part, np.float32).reshape(len(own), -1) for part in parts])
