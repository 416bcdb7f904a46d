"""The tower of Gemma 4."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from shardctl.shared.models.vision.tower import Tower
from shardctl.worker.engines.cpu.formats import Rows, whole_groups
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import ACTIVATION_COEFFICIENTS, ActivationJob, activate
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob, NormJob, add_normalised, normalise
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.vision.kernels import ClipJob, clip, normalise_any_heads
from shardctl.worker.engines.cpu.vision.model import Array, TowerModel, rms_norm, values_of
from shardctl.worker.engines.cpu.vision.patches import PatchGrid
from shardctl.worker.engines.cpu.vision.rope import AxialRope
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import constants


class Gemma4TowerModel(TowerModel):
    """Layers with an RMS norm before and after each block, norms on the heads, and gated MLPs."""

    def __init__(self, tower: Tower, weights: Mapping[str, MappedWeights], threads: int) -> None:
        super().__init__(tower, weights, threads)
        size = tower.head_dim
        self._rope = AxialRope(tower, self.patch_space.rows, axis_distance=size // 2, pair_distance=size // 4)
        self._every_row = Pointer(np.arange(tower.max_patches, dtype=np.int64))

    def place(self, grid: PatchGrid) -> Array:
        across, down = self.position_table(2)
        if (side := max(grid.height, grid.width)) > len(across):
            raise ValueError(f"A tile has {side} patches along a side, but the tower has {len(across)} positions.")
        self._rope.prepare(grid.x, grid.y)
        embeddings: Array = across[grid.x] + down[grid.y]
        return embeddings

    def layer_phases(self) -> Iterator[Phase]:
        space = self.patch_space
        rows = space.floats("normalised", self.tower.hidden)  # a block's inputs, and then its outputs
        yield from self._rope.tabulate()
        for weights in self.layers:
            for name, block in (("mixer", self._attention), ("feed_forward", self._mlp)):
                yield Phase(normalise, self._norm(weights, f"{name}_norm", self.hidden, rows), space.rows)
                yield from block(weights, rows)
                yield Phase(add_normalised, self._norm(weights, f"{name}_output_norm", rows, self.hidden), space.rows)

    def merge(self, squares: Array) -> Array:
        pooled = squares.mean(axis=1) * math.sqrt(self.tower.hidden)
        if self.tower.is_standardised:
            pooled = (pooled - values_of(self.projector, "mean")) * values_of(self.projector, "scale")
        return rms_norm(pooled, self.tower.norm_eps)

    def _attention(self, weights: MappedWeights, rows: Rows) -> Iterator[Phase]:
        tower = self.tower
        space = self.patch_space
        width = tower.heads * tower.head_dim
        projected = space.floats("projected", 3 * width)
        attended = space.floats("attended", width)
        gains = {
            "query": weights.vector("query_norm"),
            "key": weights.vector("key_norm"),
            "value": constants(1.0, tower.head_dim),
        }
        for place, (name, gain) in enumerate(gains.items()):
            heads = projected.from_column(place * width)
            yield from self._linear(weights, name, rows, heads)
            job = HeadNormJob(heads, tower.heads, tower.head_dim, gain, tower.norm_eps)
            yield Phase(normalise_any_heads, job, space.rows)
        yield from self._rope.rotate(projected)
        yield from space.attend(projected, tower.heads, tower.head_dim, 1.0, attended)
        yield from self._linear(weights, "output", attended, rows)

    def _mlp(self, weights: MappedWeights, rows: Rows) -> Iterator[Phase]:
        space = self.patch_space
        width = whole_groups(self.tower.mlp_width)
        gates = space.floats("gates", 2 * width)
        yield from self._linear(weights, "gate", rows, gates)
        yield from self._linear(weights, "up", rows, gates.from_column(width))
        job = ActivationJob(gates, gates, width, self._every_row, *ACTIVATION_COEFFICIENTS["gelu_tanh"])
        yield Phase(activate, job, space.rows)
        yield from self._linear(weights, "down", gates, rows)

    def _linear(self, weights: MappedWeights, name: str, source: Rows, target: Rows) -> Iterator[Phase]:
        """A product, within the limits on its inputs and its outputs if it has any."""
        space = self.patch_space
        if not self.tower.is_clipped:
            yield from space.linear(weights, name, source, target)
            return
        matrix = weights.group[name]
        limits = weights.vector(f"{name}_limits")
        clipped = space.floats("clipped", matrix.columns)
        yield Phase(clip, ClipJob(source, clipped, matrix.columns, limits), space.rows)
        yield from space.linear(weights, name, clipped, target)
        yield Phase(clip, ClipJob(target, target, matrix.rows, limits + 2), space.rows)

    def _norm(self, weights: MappedWeights, gain: str, source: Rows, target: Rows) -> NormJob:
        return NormJob(source, self._every_row, target, self.tower.hidden, weights.vector(gain), self.tower.norm_eps)
