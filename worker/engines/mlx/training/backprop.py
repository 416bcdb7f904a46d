"""A pass forward and back through a shard's layers. It keeps each layer's input, and recomputes one layer at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec
from shardctl.worker.engines.mlx.model import MlxModel
from shardctl.worker.engines.mlx.training.layer import KvByLayer, MlxTrainedLayer
from shardctl.worker.engines.mlx.training.loss import CrossEntropy
from shardctl.worker.training.backprop import Floats, ForwardResult, LoraPair, PackedExamples


class _Tape(NamedTuple):
    """What a pass forward leaves for the pass back."""

    examples: PackedExamples
    inputs: dict[int, mx.array]  # by layer
    cross_entropy: CrossEntropy | None = None  # on the last stage, if any row has a target


class MlxBackprop:
    """The engine's `Backprop`. It never touches the shard's KV cache, so `pause` may run any step."""

    def __init__(
        self,
        spec: ShardSpec,
        model: MlxModel,
        training: TrainingSpec,
        adapter: Mapping[int, Sequence[LoraPair]],
        pause: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._model = model
        self._pause = pause
        self._layers = {
            context.index: MlxTrainedLayer(layer, context, adapter[context.index], training, model.embed)
            for layer, context in model.layers
        }
        # The layers whose keys and values later ones read.
        self._sharing = {layer.kv_layer for index, layer in self._layers.items() if layer.kv_layer != index}

    def forward(self, examples: PackedExamples, hidden: Floats | None, is_training: bool) -> ForwardResult:
        rows = self._model.embed(mx.array(examples.tokens)) if hidden is None else mx.array(hidden)
        tape = _Tape(examples, {})
        shared_kv: KvByLayer = {}
        for index, layer in self._layers.items():
            self._pause()
            if is_training:
                tape.inputs[index] = rows
            rows, kv = layer.forward(examples, rows, shared_kv)
            if index in self._sharing:
                shared_kv[index] = kv
        if not self._spec.is_last:
            return ForwardResult(np.array(rows), 0.0, tape)
        if examples.targets.max() < 0:
            return ForwardResult(None, 0.0, tape)
        cross_entropy = CrossEntropy(self._model, rows, examples.targets, self._pause)
        return ForwardResult(None, cross_entropy.loss, tape._replace(cross_entropy=cross_entropy))

    def backward(self, tape: object, gradient: Floats | None) -> Floats | None:
        assert isinstance(tape, _Tape)
        examples, inputs, cross_entropy = tape
        if gradient is not None:
            of_rows = mx.array(gradient)
        elif cross_entropy:
            of_rows = cross_entropy.gradient()
        else:
            of_rows = mx.zeros_like(inputs[self._spec.start])
        shared_kv = {
            index: self._layers[index].attention_inputs(examples, inputs[index], {})[1] for index in self._sharing
        }
        of_kv: KvByLayer = {}
        for index, layer in reversed(self._layers.items()):
            self._pause()
            shared_kv.pop(index, None)
            of_rows = layer.backward(examples, inputs.pop(index), shared_kv, of_rows, of_kv)
        return None if self._spec.is_first else np.array(of_rows)

    def close(self) -> None:
        mx.clear_cache()
