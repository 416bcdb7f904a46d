"""The final norm, the head and the loss."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.training import HEAD_ROWS
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import SoftcapJob, softcap
from shardctl.worker.engines.cpu.training.kernels.rowwise import LossJob, cross_entropy
from shardctl.worker.engines.cpu.training.operations import rms_norm
from shardctl.worker.engines.cpu.training.workspace import TrainingWorkspace, rows_of
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.training.backprop import Floats
from shardctl.worker.weights.layout import head_group


class Head:
    """It takes only the rows that have targets, some at a time, and goes back at once, so that no logits are kept."""

    def __init__(
        self, space: TrainingWorkspace, architecture: Architecture, weights: Mapping[str, MappedWeights]
    ) -> None:
        self._space = space
        self._architecture = architecture
        self._gain = weights["norm"].vector("gain").array
        self._table = weights[head_group(architecture)].matrix("table")

    def loss(self, hidden: Floats, targets: NDArray[np.int32], gradient: Floats | None) -> float:
        """The summed cross-entropy. If there is a `gradient`, it is filled with that of `hidden`."""
        space = self._space
        if gradient is not None:
            gradient.fill(0)
        targeted = np.flatnonzero(targets >= 0)
        total = 0.0
        for start in range(0, len(targeted), HEAD_ROWS):
            rows = targeted[start : start + HEAD_ROWS]
            space.pause()
            inputs, norm_back = rms_norm(space, hidden[rows], self._gain, float(self._architecture.norm_eps))
            logits = space.floats(len(rows), self._architecture.vocabulary, max_rows=HEAD_ROWS)
            total += self._cross_entropy(space.multiply_forward(inputs, self._table, logits), targets[rows])
            if gradient is not None:
                space.pause()
                gradient[rows] = norm_back(space.multiply_backward(logits, self._table, inputs, accumulate=False))
            del logits  # so that the next rows get its memory
        return total

    def _cross_entropy(self, logits: Floats, targets: NDArray[np.int32]) -> float:
        """It replaces the logits with their gradient."""
        rows, vocabulary = logits.shape
        cap = float(self._architecture.logit_softcap or math.inf)
        if self._architecture.logit_softcap:
            self._space.run(softcap, SoftcapJob(rows_of(logits), cap), rows)
        losses = np.empty(rows, np.float32)
        self._space.run(
            cross_entropy, LossJob(rows_of(logits), vocabulary, cap, Pointer(targets), Pointer(losses)), rows
        )
        return float(losses.sum(dtype=np.float64))
