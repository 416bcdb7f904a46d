"""The pass through a shard's layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec, check_trainable, kept_layers
from shardctl.worker.engines.cpu.thread_pool import ThreadPool
from shardctl.worker.engines.cpu.training.head import Head
from shardctl.worker.engines.cpu.training.layer import PassState, TrainedLayer
from shardctl.worker.engines.cpu.training.operations import look_up
from shardctl.worker.engines.cpu.training.workspace import Backward, TrainingWorkspace
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.training.backprop import Floats, ForwardResult, LoraPair, PackedExamples


class _Tape(NamedTuple):
    """What a pass forward leaves for the pass back."""

    backwards: list[Backward]  # one for each layer
    gradient: Floats | None  # on the last stage, that of the last layer's output


class CpuBackprop:
    """The cpu engine's `Backprop`. It keeps the activations of some layers, and only the input of the others."""

    def __init__(
        self,
        spec: ShardSpec,
        weights: Mapping[str, MappedWeights],
        pool: ThreadPool,
        training: TrainingSpec,
        adapter: Mapping[int, Sequence[LoraPair]],
        pause: Callable[[], None],
    ) -> None:
        check_trainable(spec.model)
        architecture = spec.model.architecture
        head_dim = max(block.head_dim for block in architecture.blocks if isinstance(block, Attention))
        space = TrainingWorkspace(pool, training.micro_batch_tokens, head_dim, pause)
        scale = training.alpha / training.rank
        self._spec = spec
        self._space = space
        self._kept = kept_layers(spec, training)
        self._embedding = weights["embedding"].matrix("table") if spec.embeds else None
        self._layers = {
            index: TrainedLayer(space, spec, index, weights[f"layer-{index}"], adapter[index], scale)
            for index in spec.layers
        }
        self._head = Head(space, architecture, weights) if spec.is_last else None
        self._compile()

    def forward(self, examples: PackedExamples, hidden: Floats | None, is_training: bool) -> ForwardResult:
        self._check(examples, hidden)
        architecture = self._spec.model.architecture
        embedded = None
        if self._embedding:
            embedded = look_up(self._space, self._embedding, examples, architecture.embedding_scale)
        state = PassState(examples, embedded if architecture.has_layer_embeddings else None)
        hidden = embedded if hidden is None else self._space.copy(hidden)
        assert hidden is not None
        backwards = []
        for index, layer in self._layers.items():
            if is_training and index in self._kept:
                hidden, backward = layer(hidden, state)
                backwards.append(backward)
            else:
                if is_training:
                    backwards.append(_recomputing(layer, hidden, state))
                hidden = layer(hidden, state)[0]
        if not self._head:
            return ForwardResult(hidden, 0.0, _Tape(backwards, None))
        gradient = self._space.floats(*hidden.shape) if is_training else None
        return ForwardResult(None, self._head.loss(hidden, examples.targets, gradient), _Tape(backwards, gradient))

    def backward(self, tape: object, gradient: Floats | None) -> Floats | None:
        assert isinstance(tape, _Tape)
        gradient = tape.gradient if gradient is None else gradient
        assert gradient is not None
        while tape.backwards:
            gradient = tape.backwards.pop()(gradient)
        return None if self._spec.is_first else gradient

    def close(self) -> None:
        """Its buffers go with the object, and the threads are the shard's."""

    def _compile(self) -> None:
        """Take one token forward and a gradient of zeros back, so that no later pass waits for the compiler."""
        token = np.zeros(1, np.int32)
        zeros = np.zeros((1, self._spec.model.architecture.hidden), np.float32)
        result = self.forward(PackedExamples([1], token, token), None if self._spec.is_first else zeros, True)
        self.backward(result.tape, zeros)

    def _check(self, examples: PackedExamples, hidden: Floats | None) -> None:
        """Kernels check no bounds."""
        rows = len(examples.tokens)
        sizes = {sum(examples.lengths), len(examples.targets), rows if hidden is None else len(hidden)}
        if sizes != {rows} or not 0 < rows <= self._space.max_rows or min(examples.lengths) < 1:
            raise InvalidRequestError(
                f"A micro-batch needs from 1 to {self._space.max_rows:,} tokens, and a row and a target for each."
            )


def _recomputing(layer: TrainedLayer, hidden: Floats, state: PassState) -> Backward:
    """The way back through a layer that first goes forward again."""
    return lambda gradient: layer(hidden, state)[1](gradient)
