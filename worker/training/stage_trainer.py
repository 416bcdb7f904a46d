"""The tasks of a training job, on one shard."""

from collections.abc import Callable

import numpy as np

from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol import training as t
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES, Frame
from shardctl.worker.core.trainer import TaskResult, TrainerTask
from shardctl.worker.training.adapter_state import AdapterState
from shardctl.worker.training.backprop import Floats, PackedExamples, TrainableShard

# A layer's state crosses the wire in one frame, with its tensors' names.
_MAX_LAYER_BYTES = MAX_FRAME_BYTES - 1_000_000


class StageTrainer:
    """The core's `Trainer`: a shard's part of the adapter, and the passes that have gone forward and not yet back."""

    def __init__(
        self, shard: TrainableShard, spec: ShardSpec, manifest: Manifest, prepare: t.Prepare, pause: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._adapter = AdapterState(spec, manifest, prepare.spec)
        largest = max(sum(pair.a.nbytes + pair.b.nbytes for pair in pairs) for pairs in self._adapter.pairs.values())
        if largest > _MAX_LAYER_BYTES:
            raise InvalidRequestError(
                f"At rank {prepare.spec.rank} the adapter of a layer takes {format_bytes(largest)}, and the limit is "
                f"{format_bytes(_MAX_LAYER_BYTES)}. Use a lower --rank."
            )
        self._backprop = shard.backprop(prepare.spec, self._adapter.pairs, pause)
        self._tapes: dict[int, object] = {}  # by the number of their micro-batch

    def run(self, work: TrainerTask, payload: Frame) -> TaskResult:
        # A loss that is not finite is reported as such.
        with np.errstate(all="ignore"):
            match work:
                case t.Forward():
                    return self._forward(work, payload)
                case t.Backward(number):
                    return TaskResult(payload=self._backward(self._tapes.pop(number), self._rows(payload)))
                case t.MeasureGradients():
                    return TaskResult(total=self._adapter.squared_gradient_norm())
                case t.ApplyGradients(update, scale):
                    self._adapter.apply_gradients(update, scale)
                case t.PutState(layer, part):
                    self._adapter.restore(layer, part, bytes(payload))
                case t.GetState(layer, part):
                    return TaskResult(payload=self._adapter.save(layer, part))
        return TaskResult()

    def close(self) -> None:
        self._tapes.clear()
        self._backprop.close()

    def _forward(self, work: t.Forward, payload: Frame) -> TaskResult:
        hidden = None if self._spec.is_first else self._rows(payload)
        result = self._backprop.forward(self._examples(work.batch), hidden, work.is_training)
        if self._spec.is_last:
            return TaskResult(result.loss, self._backward(result.tape, None) if work.is_training else b"")
        if work.is_training:
            self._tapes[work.number] = result.tape
        assert result.hidden is not None
        return TaskResult(payload=result.hidden.tobytes())

    def _backward(self, tape: object, gradient: Floats | None) -> bytes:
        of_input = self._backprop.backward(tape, gradient)
        return b"" if of_input is None else of_input.tobytes()

    def _examples(self, batch: t.MicroBatch) -> PackedExamples:
        tokens = np.frombuffer(batch.tokens, "<i4")
        targets = np.frombuffer(batch.targets, "<i4")
        size = self._spec.model.architecture.vocabulary
        if tokens.min() < 0 or targets.min() < t.NO_TARGET or max(tokens.max(), targets.max()) >= size:
            raise InvalidRequestError(f"An example has a token id outside this model's, from 0 to {size - 1:,}.")
        return PackedExamples(batch.lengths, tokens, targets)

    def _rows(self, payload: Frame) -> Floats:
        """A copy, which is aligned, and which the engine may keep and change."""
        return np.frombuffer(payload, "<f4").reshape(-1, self._spec.model.architecture.hidden).copy()
