"""A shard that computes in this process."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.checks import check_step
from shardctl.worker.engines.mlx.attention import Batch
from shardctl.worker.engines.mlx.hardware import Hardware
from shardctl.worker.engines.mlx.kv_cache import Cache
from shardctl.worker.engines.mlx.model import MlxModel
from shardctl.worker.engines.mlx.precision import Precision, choose_precision, narrowed
from shardctl.worker.engines.mlx.ranks.slicing import slice_layer
from shardctl.worker.engines.mlx.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


def load_shard(
    spec: ShardSpec,
    checkpoint: Checkpoint,
    hardware: Hardware,
    on_progress: OnProgress,
    ring: mx.distributed.Group | None = None,
) -> "MlxShard":
    """With a `ring`, it is this rank's slice of the layers."""
    hardware.select()
    precision = choose_precision(spec.model, checkpoint.manifest, hardware.is_processor)
    network = MlxModel(spec, checkpoint.manifest.config)
    on_layer = partial(slice_layer, network.module, ring) if ring else None
    shard = MlxShard(spec, network, precision, hardware)
    try:
        load_weights(network.module, spec.model.dtype, precision.weights, checkpoint, on_progress, on_layer)
        shard.warm_up()
    except BaseException:
        shard.close()
        raise
    return shard


class MlxShard:
    def __init__(self, spec: ShardSpec, network: MlxModel, precision: Precision, hardware: Hardware) -> None:
        self._spec = spec
        self._loaded: tuple[MlxModel, Cache] | None = network, Cache(spec, precision.cache)
        self._activations = precision.activations
        self._hardware = hardware
        hardware.hold(spec)

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        network, cache = self._parts()
        spec, a = self._spec, self._spec.model.architecture
        logit_rows = logit_rows if spec.is_last else ()
        check_step(spec, spans, inputs, logit_rows)
        cache.extend(spans)
        nothing = np.empty((0, a.vocabulary if spec.is_last else a.hidden), np.float32)
        if not len(inputs):
            return nothing
        given = mx.array(np.require(inputs, requirements=["ALIGNED", "WRITEABLE"]))
        hidden = network.embed(given, self._activations) if spec.is_first else narrowed(given, self._activations)
        hidden = network.run_layers(hidden, Batch(spans, cache))
        if spec.is_last and (spec.rank or not logit_rows):  # only rank 0 samples
            mx.eval(hidden)
            return nothing
        output = network.logits(hidden[mx.array(list(logit_rows))]) if spec.is_last else hidden
        return np.array(output.astype(mx.float32))

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._parts()[1].fork(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._parts()[1].truncate(handle, length)

    def free(self, handle: int) -> None:
        self._parts()[1].free(handle)

    def lengths(self) -> dict[int, int]:
        return dict(self._parts()[1].lengths)

    def close(self) -> None:
        if self._loaded:
            self._loaded = None
            self._hardware.release(self._spec)

    def warm_up(self) -> None:
        """A GPU builds each kernel when it first meets it."""
        hidden = self._spec.model.architecture.hidden
        token = np.zeros(1, np.int32) if self._spec.is_first else np.zeros((1, hidden), np.float32)
        self.forward([Span(0, 0, 1)], token, [0])
        self.free(0)

    def _parts(self) -> tuple[MlxModel, Cache]:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded
