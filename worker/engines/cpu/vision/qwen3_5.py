"""The tower of Qwen3.5."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardctl.shared.models.vision.tower import Tower
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.vision.model import Array, TowerModel
from shardctl.worker.engines.cpu.vision.patches import PatchGrid
from shardctl.worker.engines.cpu.vision.rope import AxialRope
from shardctl.worker.engines.cpu.weights import MappedWeights


class Qwen35TowerModel(TowerModel):
    """Plain layers with a rope, and an MLP as the projector."""

    def __init__(self, tower: Tower, weights: Mapping[str, MappedWeights], threads: int) -> None:
        super().__init__(tower, weights, threads)
        size = tower.head_dim
        self._rope = AxialRope(tower, self.patch_space.rows, axis_distance=size // 4, pair_distance=size // 2)

    def place(self, grid: PatchGrid) -> Array:
        self._rope.prepare(grid.y, grid.x)
        by_row = _interpolated(self.position_table(self.tower.positions), grid.height)
        by_column = _interpolated(by_row.swapaxes(0, 1), grid.width)
        return by_column[grid.x, grid.y]

    def layer_phases(self) -> Iterator[Phase]:
        yield from self._rope.tabulate()
        yield from self.plain_layers(self._rope.rotate)

    def projector_phases(self) -> Iterator[Phase]:
        activated = self.row_space.floats("activated", self.projector.group["up"].rows)
        yield from self.row_space.linear(self.projector, "up", self.merged, activated, "gelu")
        yield from self.row_space.linear(self.projector, "projection", activated, self.outputs)


def _interpolated(table: Array, count: int) -> Array:
    """Stretched linearly to so many entries on its first axis. The first and the last stay as they are."""
    last = len(table) - 1
    places = np.arange(count, dtype=np.float32) * last / max(count - 1, 1)
    below = places.astype(np.int64)
    share = (places - np.floor(places))[:, None, None]
    result = table[below]
    result *= 1 - share
    result += table[np.minimum(below + 1, last)] * share
    return result
