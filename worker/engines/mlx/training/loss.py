"""The cross-entropy of the head, a block of the vocabulary at a time, so that no row's logits ever exist whole."""

from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.worker.engines.mlx.matrices import Matrix, rows_of
from shardctl.worker.engines.mlx.model import MlxModel
from shardctl.worker.engines.mlx.training.matrices import for_training

_BLOCK_TOKENS = 1024


class CrossEntropy:
    """The loss of a micro-batch that has targets, summed over them. No other row reaches the head."""

    def __init__(
        self, model: MlxModel, hidden: mx.array, targets: NDArray[np.int32], pause: Callable[[], None]
    ) -> None:
        self._model = model
        self._hidden = hidden
        self._pause = pause
        self._rows = mx.array(np.flatnonzero(targets >= 0))
        self._targets = mx.array(targets[targets >= 0])[:, None]
        normalised = self._normalise(hidden)
        self._log_sums = mx.full(self._targets.shape, -mx.inf)  # of the exponentials of each row's logits
        target_logits = mx.zeros(self._targets.shape)
        for block, is_target in self._blocks():
            logits = self._logits(block, normalised)
            self._log_sums = mx.logaddexp(self._log_sums, mx.logsumexp(logits, axis=1, keepdims=True))
            target_logits += mx.where(is_target, logits, 0).sum(axis=1, keepdims=True)
            mx.eval(self._log_sums, target_logits)
        self.loss = float((self._log_sums - target_logits).sum())

    def gradient(self) -> mx.array:
        """That of the hidden states."""
        normalised = self._normalise(self._hidden)
        gradient = mx.zeros_like(normalised)
        for block, is_target in self._blocks():
            gradient += mx.grad(self._share)(normalised, block, is_target)
            mx.eval(gradient)
        return mx.vjp(self._normalise, [self._hidden], [gradient])[1][0]

    def _share(self, normalised: mx.array, block: Matrix, is_target: mx.array) -> mx.array:
        """Its gradient is one block's share of the loss's: the probabilities, less one at each target."""
        logits = self._logits(block, normalised)
        return (mx.exp(logits - self._log_sums) - mx.where(is_target, logits, 0)).sum()

    def _blocks(self) -> Iterator[tuple[Matrix, mx.array]]:
        """Each part of the head, and which of its logits are those of targets."""
        head = for_training(self._model.head)
        for first in range(0, head.rows, _BLOCK_TOKENS):
            self._pause()
            block = rows_of(head, slice(first, first + _BLOCK_TOKENS))
            yield block, mx.equal(self._targets, mx.arange(first, first + block.rows))

    def _normalise(self, hidden: mx.array) -> mx.array:
        return self._model.final_norm(hidden[self._rows])

    def _logits(self, block: Matrix, normalised: mx.array) -> mx.array:
        return self._model.capped(block.multiply(normalised))
