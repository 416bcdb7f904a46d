"""What training needs from an engine: a pass forward and back through a shard's layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.training import TrainingSpec
from shardctl.worker.weights.lora import AdaptableModule

Floats = NDArray[np.float32]


class LoraPair(NamedTuple):
    """The two matrices of one module, as PEFT has them. The optimiser changes them in place, between passes."""

    module: AdaptableModule
    a: Floats  # rank by inputs
    b: Floats  # outputs by rank
    a_gradient: Floats  # a pass back adds to these
    b_gradient: Floats


class PackedExamples(NamedTuple):
    """A micro-batch as arrays. Each example has its own positions from 0, and sees no other."""

    lengths: Sequence[int]
    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]  # for each row, the token that it should predict, or a negative number


class ForwardResult(NamedTuple):
    """What a pass forward gives."""

    hidden: Floats | None  # for the next stage; valid until the next call
    loss: float  # from the last stage: the cross-entropy, summed over the targets
    tape: object  # what the engine keeps for the pass back


class Backprop(Protocol):
    """A shard's layers with an adapter that is being trained. The shard goes on serving between and within passes."""

    def forward(self, examples: PackedExamples, hidden: Floats | None, is_training: bool) -> ForwardResult:
        """`hidden` is from the stage before. Several passes may have gone forward before the first comes back."""

    def backward(self, tape: object, gradient: Floats | None) -> Floats | None:
        """Add to the adapter's gradients, and return that of the input, unless the shard is first.

        `gradient` is that of the output. The last stage is given none, and starts from its summed loss.
        """

    def close(self) -> None: ...


@runtime_checkable
class TrainableShard(Protocol):
    """The shard of an engine that declares `training`."""

    def backprop(
        self, training: TrainingSpec, adapter: Mapping[int, Sequence[LoraPair]], pause: Callable[[], None]
    ) -> Backprop:
        """`adapter` is by layer. A pass calls `pause` at least once in each layer, which runs other steps or raises."""
