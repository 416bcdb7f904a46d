"""An adapter's low-rank weights, laid out for the kernels. They are small, so no converted file holds them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.cpu.jobs import Pointer, allocate
from shardctl.worker.engines.cpu.kernels.low_rank import ThinMatrix
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.weights.lora import LowRank

# A chunk with fewer columns would take less time than handing it to another thread.
_CHUNK_COLUMNS = 1024


class LowRankPanels(NamedTuple):
    """The two factors of what an adapter adds to one matrix."""

    down: ThinMatrix
    up: ThinMatrix

    @classmethod
    def of(cls, weights: LowRank) -> "LowRankPanels":
        return cls(_thin_matrix(weights.down), _thin_matrix(weights.up))


def _thin_matrix(values: NDArray[np.float32]) -> ThinMatrix:
    rows, columns = values.shape[-2:]
    by_head = np.pad(values.reshape(-1, rows, columns), ((0, 0), (0, -rows % LANES), (0, 0)))
    panels = by_head.reshape(-1, LANES, columns).swapaxes(1, 2)
    # Where modules are stacked, each output has zeros for the ranks of the others.
    is_used = np.count_nonzero(panels, axis=2) > 0
    from_first = np.logical_or.accumulate(is_used, axis=1)
    to_last = np.logical_or.accumulate(is_used[:, ::-1], axis=1)[:, ::-1]
    is_kept = from_first & to_last
    starts = np.concatenate([[0], np.cumsum(is_kept.sum(axis=1))])
    data = allocate(np.float32, int(starts[-1]), LANES)
    data[:] = panels[is_kept]
    chunk_panels = -(-_CHUNK_COLUMNS * len(panels) // max(len(data), 1))
    return ThinMatrix(
        data=Pointer(data),
        starts=Pointer(starts),
        first_columns=Pointer(is_kept.argmax(axis=1)),
        panels=len(panels),
        head_panels=len(panels) // len(by_head),
        chunk_panels=chunk_panels,
        chunks=-(-len(panels) // chunk_panels),
    )
