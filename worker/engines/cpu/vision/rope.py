"""The rotary embedding of a patch's two coordinates."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.rope import Rope
from shardctl.shared.models.vision.tower import Tower
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.formats import Rows, float_rows
from shardctl.worker.engines.cpu.jobs import Pointer, integers
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, tabulate
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.vision.kernels import AxialRopeJob, rotate_axes


class AxialRope:
    """A table of cosines and sines for each axis, and the phases that fill and use them."""

    def __init__(self, tower: Tower, patches: Pointer, axis_distance: int, pair_distance: int) -> None:
        """`patches` is their number in a tile. The distances are those of `AxialRopeJob`."""
        self._tower = tower
        self._patches = patches
        self._axis_distance = axis_distance
        self._pair_distance = pair_distance
        radians = frequencies(Rope(theta=tower.rope_theta), tower.head_dim // 2, tower.max_patches)
        self._axes = [
            RopeTable(
                positions=Rows(integers(tower.max_patches), 1),
                axes=integers(len(radians)),
                frequencies=Pointer(radians),
                pairs=len(radians),
                magnitude=1.0,
                interleaved=False,
                table=float_rows(tower.max_patches, 2 * len(radians)),
            )
            for _ in range(2)
        ]

    def prepare(self, *coordinates: NDArray[np.int64]) -> None:
        """Those of the next tile's patches, on each axis."""
        for axis, values in zip(self._axes, coordinates, strict=True):
            axis.positions.data.array[: len(values)] = values

    def tabulate(self) -> Iterator[Phase]:
        """Once for all layers."""
        for axis in self._axes:
            yield Phase(tabulate, axis, self._patches)

    def rotate(self, projected: Rows) -> Iterator[Phase]:
        """The queries and the keys, with which each row begins."""
        job = AxialRopeJob(
            rows=projected,
            heads=2 * self._tower.heads,
            head_dim=self._tower.head_dim,
            first_axis=self._axes[0],
            second_axis=self._axes[1],
            axis_distance=self._axis_distance,
            pair_distance=self._pair_distance,
        )
        yield Phase(rotate_axes, job, self._patches)
