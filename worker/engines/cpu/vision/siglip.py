"""The towers that are built on SigLIP's encoder."""

from collections.abc import Iterator

from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.vision.model import Array, TowerModel, rms_norm, values_of
from shardctl.worker.engines.cpu.vision.patches import PatchGrid


class SiglipModel(TowerModel):
    """SmolVLM's tower, whose pixel shuffle is the plain `merge`."""

    def place(self, grid: PatchGrid) -> Array:
        """A tile with fewer or more patches than the table is stretched over all of it."""
        side = self.tower.positions
        return self.position_table(side)[grid.y * side // grid.height, grid.x * side // grid.width]

    def layer_phases(self) -> Iterator[Phase]:
        return self.plain_layers()


class Gemma3TowerModel(SiglipModel):
    """Gemma 3's tower, which pools its patches."""

    def merge(self, squares: Array) -> Array:
        return rms_norm(squares.mean(axis=1), self.tower.norm_eps) * values_of(self.projector, "pooled_norm")
