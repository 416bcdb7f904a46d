"""The points in a step at which the ranks of a tensor-parallel stage put their results together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.cpu.formats import Rows


class AllReduce(NamedTuple):
    """Ranks are added in their order, so that every one of them has the same bits."""

    source: Rows
    target: Rows
    accumulate: bool

    def run(self, group: Communicator, rows: int) -> None:
        own, target = self.source.data.array[:rows].ravel(), self.target.data.array[:rows].ravel()
        first, second, *others = (np.frombuffer(part, np.float32) for part in group.exchange(own.data.cast("B")))
        total = first + second
        for other in others:
            total += other
        if self.accumulate:
            target += total
        else:
            target[:] = total


def gather_logits(group: Communicator, own: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each rank has a share of the vocabulary. Rank 0 gets the whole, and the others keep theirs."""
    parts = group.gather(own.data.cast("B"))
    return np.hstack([np.frombuffer(part, np.float32).reshape(len(own), -1) for part in parts]) if parts else own
