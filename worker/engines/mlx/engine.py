"""The engine and its shards, as a worker sees them."""

from collections.abc import Sequence
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.shared.config import FAMILIES, MLX_FAMILIES
from shardctl.shared.model import BYTES_PER_WEIGHT, ServedDtype, ShardSpec
from shardctl.shared.progress import OnProgress
from shardctl.shared.speeds import Speeds
from shardctl.shared.steps import Span
from shardctl.worker.core.group import Group
from shardctl.worker.engines.checks import check_step
from shardctl.worker.engines.mlx import gauge
from shardctl.worker.engines.mlx.attention import Batch
from shardctl.worker.engines.mlx.cache import Cache
from shardctl.worker.engines.mlx.hardware import Hardware
from shardctl.worker.engines.mlx.network import Network
from shardctl.worker.engines.mlx.precision import Precision, choose_precision, narrowed
from shardctl.worker.engines.mlx.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


class MlxEngine:
    name = "mlx"
    families: tuple[str, ...] = FAMILIES + MLX_FAMILIES
    dtypes: tuple[ServedDtype, ...] = tuple(BYTES_PER_WEIGHT)
    rank_links: Literal["ours", "unencrypted"] | None = "unencrypted"
    numerics = 1

    def __init__(self, hardware: Hardware) -> None:
        self.device = hardware.name
        self.memory_bytes = hardware.memory_bytes()
        self._hardware = hardware

    def measure(self) -> Speeds:
        return gauge.measure(self._hardware)

    def load(self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: Group | None) -> "MlxShard":
        layers = spec.model.architecture.layers
        if not 0 <= spec.start <= spec.end <= layers:
            raise ValueError(f"A model of {layers} layers has no layers {spec.start} to {spec.end}.")
        self._hardware.select()
        precision = choose_precision(spec.model, checkpoint.manifest, self._hardware.is_processor)
        network = Network(spec, checkpoint.manifest.config)
        shard = MlxShard(spec, network, precision, self._hardware)
        try:
            load_weights(network.module, spec.model.dtype, precision.weights, checkpoint, on_progress)
            shard.warm_up()
        except BaseException:
            shard.close()
            raise
        return shard


class MlxShard:
    def __init__(self, spec: ShardSpec, network: Network, precision: Precision, hardware: Hardware) -> None:
        self._spec = spec
        self._loaded: tuple[Network, Cache] | None = network, Cache(spec, precision.cache)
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
        if spec.is_last and not logit_rows:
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

    def _parts(self) -> tuple[Network, Cache]:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded
