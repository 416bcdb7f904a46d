"""What the forward passes of all towers share."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.vision.tower import Tower
from shardctl.worker.engines.cpu.encoder.layer import LayerSettings, encoder_layer
from shardctl.worker.engines.cpu.encoder.workspace import EncoderWorkspace
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.vision.patches import PatchGrid
from shardctl.worker.engines.cpu.weights import MappedWeights

Array = NDArray[np.float32]


class TowerModel:
    """The forward pass of one kind of tower, in two lists of phases.

    The first works on a row for each patch. `merge` then makes one row of each square of patches, and the second list
    projects those rows to the language model's width.
    """

    def __init__(self, tower: Tower, weights: Mapping[str, MappedWeights], threads: int) -> None:
        self.tower = tower
        self.embedding = weights["embedding"]
        self.layers = [weights[f"layer-{index}"] for index in range(tower.layers)]
        self.projector = weights["projector"]
        self.patch_space = EncoderWorkspace(tower.max_patches, threads)
        self.pixels = self.patch_space.floats("pixels", tower.patch_values)
        self.hidden = self.patch_space.floats("hidden", tower.hidden)
        self.row_space = EncoderWorkspace(tower.max_rows, threads)
        self.merged = self.row_space.floats("merged", self.projector.group["projection"].columns)
        self.outputs = self.row_space.floats("outputs", tower.output_width)

    def place(self, grid: PatchGrid) -> Array:
        """Tell any rope where the next tile's patches are, and return their position embeddings."""
        raise NotImplementedError

    def encoder_phases(self) -> Iterator[Phase]:
        """From `pixels`, and from the position embeddings in `hidden`, to `hidden`."""
        yield from self.patch_space.linear(self.embedding, "patch", self.pixels, self.hidden, accumulate=True)
        yield from self.layer_phases()

    def layer_phases(self) -> Iterator[Phase]:
        raise NotImplementedError

    def merge(self, squares: Array) -> Array:
        """From hidden states by square and patch to the rows of `merged`. By default they are laid side by side."""
        return squares.reshape(len(squares), -1)

    def projector_phases(self) -> Iterator[Phase]:
        """From `merged` to `outputs`."""
        return self.row_space.linear(self.projector, "projection", self.merged, self.outputs)

    def plain_layers(self, rotate: Callable[[Rows], Iterable[Phase]] = lambda projected: ()) -> Iterator[Phase]:
        """Layers with layer norms and plain MLPs, and the norm that follows the last."""
        tower = self.tower
        settings = LayerSettings(tower.heads, tower.head_dim**-0.5, "gelu_tanh", tower.norm_eps)
        for weights in self.layers:
            yield from encoder_layer(self.patch_space, settings, weights, self.hidden, rotate)
        yield self.patch_space.layer_norm(self.projector, "norm", tower.norm_eps, self.hidden, self.hidden)

    def position_table(self, height: int) -> Array:
        """The stored position embeddings, with so many on the first of two axes."""
        return values_of(self.embedding, "positions").reshape(height, -1, self.tower.hidden)


def values_of(weights: MappedWeights, name: str) -> Array:
    """A vector, without its padding."""
    return weights.vector(name).array[: weights.group[name].rows]


def rms_norm(rows: Array, epsilon: float) -> Array:
    """Without a gain."""
    normalised: Array = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + epsilon)
    return normalised
