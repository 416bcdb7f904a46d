"""Finds a tower's weights in a checkpoint, and brings them into memory through converted files."""

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.tensor_finder import TensorSlice
from shardctl.shared.errors import ModelError
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.tensors import TensorSpec, WeightSpec
from shardctl.shared.models.vision import tower_kinds
from shardctl.shared.models.vision.tower import CHANNELS, Tower
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.engines.cpu.thread_pool import ThreadPool
from shardctl.worker.engines.cpu.weights import FORMAT_VERSION, MappedWeights, load_groups
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.converted import ConvertedWeights
from shardctl.worker.weights.layout import WeightGroup
from shardctl.worker.weights.stacked import Weight


def load_tower_weights(
    tower: Tower, checkpoint: Checkpoint, pool: ThreadPool, on_progress: OnProgress
) -> dict[str, MappedWeights]:
    """By group. They have a folder of their own among the converted weights, whatever the language model's dtype."""
    converted = ConvertedWeights(checkpoint.manifest.source, f"tower-{tower.dtype}", FORMAT_VERSION)
    return load_groups(_tower_weights(tower, checkpoint), tower.dtype, converted, checkpoint, pool, on_progress)


def _tower_weights(tower: Tower, checkpoint: Checkpoint) -> dict[str, WeightGroup]:
    """The groups `embedding`, `layer-N` and `projector`. Raises if a tensor is missing or has another shape."""
    kind = tower_kinds()[tower.kind]

    def locate(wanted: TensorSpec) -> TensorSlice:
        name = kind.stored_name(wanted, checkpoint.manifest.tensors)
        return TensorSlice(name, wanted.shape, wanted.rows or range(wanted.shape[0]), transposed=wanted.transposed)

    def find(name: str, wanted: WeightSpec) -> Weight:
        slices = [locate(tensor) for tensor in wanted.tensors]
        if name == "patch":
            return _PatchMatrix(checkpoint, slices[0], tower)
        return Weight(checkpoint, slices, offset=kind.gain_offset if wanted.is_gain else 0.0)

    return {
        name: {role: find(role, wanted) for role, wanted in group.items()}
        for name, group in kind.weights(tower).items()
    }


class _PatchMatrix(Weight):
    """The weights that embed patches, as a float32 matrix over a patch's rows, columns and channels.

    Most checkpoints store a convolution. A picture stands for every frame of a video, so the frames are added up.
    """

    def __init__(self, checkpoint: Checkpoint, vector: TensorSlice, tower: Tower) -> None:
        super().__init__(checkpoint, [vector])
        self._stored_values = self.rows
        self.is_matrix = True
        self.rows = tower.hidden
        self.columns = tower.patch_values
        shape = checkpoint.manifest.find(vector.tensor).shape
        is_convolution = tower_kinds()[tower.kind].has_patch_convolution
        self._has_channels_first = is_convolution and shape[1:2] == (CHANNELS,)  # as in torch; MLX has them last
        if shape[0] != tower.hidden or (is_convolution and not self._has_channels_first and shape[-1] != CHANNELS):
            raise ModelError(
                f"{vector.tensor} in {checkpoint.manifest.source.location} has the shape {shape}, which does not "
                f"turn patches of {tower.patch} by {tower.patch} pixels into {tower.hidden} values."
            )

    def floats(self, start: int, end: int, fitting: Dtype = "f32") -> NDArray[np.float32]:
        (values,) = self._vector_runs(0, self._stored_values)
        kernels = values.reshape(self.rows, -1)[start:end]
        if self._has_channels_first:
            kernels = kernels.reshape(len(kernels), CHANNELS, -1).swapaxes(1, 2)
        matrix: NDArray[np.float32] = kernels.reshape(len(kernels), -1, self.columns).sum(axis=1)
        return matrix
