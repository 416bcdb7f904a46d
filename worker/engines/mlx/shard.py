"""A shard that computes in this process."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.shard import BaseShard
from shardctl.worker.engines.mlx.attention import RaggedBatch
from shardctl.worker.engines.mlx.hardware import MlxDevice
from shardctl.worker.engines.mlx.kv_cache import KvCache
from shardctl.worker.engines.mlx.model import MlxModel
from shardctl.worker.engines.mlx.precision import Precision, choose_precision, narrowed
from shardctl.worker.engines.mlx.ranks.slicing import slice_layer
from shardctl.worker.engines.mlx.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


def load_shard(
    spec: ShardSpec,
    checkpoint: Checkpoint,
    device: MlxDevice,
    on_progress: OnProgress,
    ring: mx.distributed.Group | None = None,
) -> "MlxShard":
    """With a `ring`, it is this rank's slice of the layers."""
    device.select()
    precision = choose_precision(spec.model, checkpoint.manifest, device.is_processor)
    model = MlxModel(spec, checkpoint.manifest.config)
    on_layer = partial(slice_layer, model.module, ring) if ring else None
    shard = MlxShard(spec, model, precision, device)
    try:
        load_weights(model.module, spec.model, precision.weights, checkpoint, on_progress, on_layer)
        shard.warm_up()
    except BaseException:
        shard.close()
        raise
    return shard


class _Loaded(NamedTuple):
    model: MlxModel
    cache: KvCache


class MlxShard(BaseShard[_Loaded]):
    """A shard whose step calls mlx-lm's layers in this process."""

    def __init__(self, spec: ShardSpec, model: MlxModel, precision: Precision, device: MlxDevice) -> None:
        super().__init__(spec, _Loaded(model, KvCache(spec, precision.cache)))
        self._activations = precision.activations
        self._device = device
        device.hold(spec)

    def _compute(
        self, loaded: _Loaded, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]
    ) -> NDArray[np.float32]:
        spec = self.spec
        model = loaded.model
        architecture = spec.model.architecture
        nothing = np.empty((0, architecture.vocabulary if spec.is_last else architecture.hidden), np.float32)
        if not len(inputs):
            return nothing
        given = mx.array(np.require(inputs, requirements=["ALIGNED", "WRITEABLE"]))
        hidden = model.embed(given, self._activations) if spec.is_first else narrowed(given, self._activations)
        hidden = model.run_layers(hidden, RaggedBatch(spans, loaded.cache))
        if spec.is_last and (spec.rank > 0 or not logit_rows):  # only rank 0 samples
            mx.eval(hidden)
            return nothing
        output = model.logits(hidden[mx.array(list(logit_rows))]) if spec.is_last else hidden
        return np.array(output.astype(mx.float32))

    def _release(self) -> None:
        self._device.release(self.spec)

    def warm_up(self) -> None:
        """A GPU builds each kernel when it first meets it."""
        hidden = self.spec.model.architecture.hidden
        token = np.zeros(1, np.int32) if self.spec.is_first else np.zeros((1, hidden), np.float32)
        self.forward([Span(0, 0, 1)], token, [0])
        self.free(0)
