"""A shard that computes in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec, check_trainable
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.steps import Sample, Sampling, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.engines.common.device_sampling import DeviceSampledShard
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs
from shardctl.worker.engines.common.shard import Tokens, output_width
from shardctl.worker.engines.mlx.batch import RaggedBatch
from shardctl.worker.engines.mlx.delegated.model import DelegatedModel
from shardctl.worker.engines.mlx.delegated.weights import load_parameters
from shardctl.worker.engines.mlx.hardware import MlxDevice
from shardctl.worker.engines.mlx.kv_cache import KvCache
from shardctl.worker.engines.mlx.model import MlxModel
from shardctl.worker.engines.mlx.precision import Precision, choose_precision
from shardctl.worker.engines.mlx.sampling.sampler import Picks
from shardctl.worker.engines.mlx.training.backprop import MlxBackprop
from shardctl.worker.engines.mlx.weights import load_weights
from shardctl.worker.training.backprop import LoraPair
from shardctl.worker.weights.checkpoint import Checkpoint


class ForwardPass(Protocol):
    """A shard's part of a model, with its weights on the device."""

    def run_layers(self, hidden: mx.array | None, tokens: mx.array | None, batch: RaggedBatch) -> mx.array:
        """The first stage is given no hidden states, and only a stage that embeds is given tokens."""

    def final_norm(self, hidden: mx.array) -> mx.array: ...

    def logits(self, normalised: mx.array) -> mx.array: ...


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
    device.hold(spec)
    try:
        model = _load_model(spec, checkpoint, precision, on_progress, ring)
        shard = MlxShard(spec, _Loaded(model, KvCache(spec, precision.cache)), device)
        shard.warm_up()
    except BaseException:
        device.release(spec)
        raise
    return shard


def _load_model(
    spec: ShardSpec,
    checkpoint: Checkpoint,
    precision: Precision,
    on_progress: OnProgress,
    ring: mx.distributed.Group | None,
) -> ForwardPass:
    if not spec.model.architecture.delegated_to:
        return MlxModel(spec, load_weights(spec, checkpoint, precision, on_progress), ring)
    model = DelegatedModel(spec, checkpoint.manifest.config, precision.activations)
    load_parameters(model.module, spec.model.dtype, precision.weights, checkpoint, on_progress)
    return model


class _Loaded(NamedTuple):
    model: ForwardPass
    cache: KvCache


class _Round(NamedTuple):
    """A step that the device has been given."""

    hidden: mx.array  # after the last layer
    picks: Picks


class MlxShard(DeviceSampledShard[_Loaded, _Round]):
    """A shard whose step runs in this process."""

    def __init__(self, spec: ShardSpec, loaded: _Loaded, device: MlxDevice) -> None:
        """The device holds `spec` already, and is told when the shard closes."""
        super().__init__(spec, loaded)
        self._device = device

    def _compute(
        self,
        loaded: _Loaded,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        spec = self.spec
        model = loaded.model
        nothing = np.empty((0, output_width(spec)), np.float32)
        if not len(inputs):
            return nothing
        hidden = model.run_layers(
            hidden=None if spec.is_first else _upload(inputs),
            tokens=None if tokens is None else _upload(tokens),
            batch=RaggedBatch(spans, loaded.cache, pictures),
        )
        if spec.is_last and (spec.rank > 0 or not logit_rows):  # only rank 0 samples
            mx.eval(hidden)
            return nothing
        output = model.final_norm(hidden[mx.array(list(logit_rows))]) if spec.is_last else hidden
        if spec.has_head:
            output = model.logits(output)
        return np.array(output.astype(mx.float32))

    def _start_round(self, loaded: _Loaded, inputs: StepInputs, earlier: Sequence[_Round]) -> _Round:
        model = loaded.model
        batch = RaggedBatch(inputs.spans, loaded.cache, PictureInputs(inputs.tile_rows, inputs.rope_positions))
        tokens: mx.array | None
        if earlier:
            # MLX would copy a cache that is still being read. The head and the sampler keep the device busy meanwhile.
            mx.eval(earlier[-1].hidden)
            tokens = earlier[-1].picks.tokens
        else:
            tokens = _upload(inputs.tokens) if self.spec.embeds else None
        hidden = model.run_layers(None if inputs.hidden is None else _upload(inputs.hidden), tokens, batch)
        rows = mx.array([task.row for task in inputs.sample_tasks])
        logits = model.logits(model.final_norm(hidden[rows])).astype(mx.float32)
        return _Round(hidden, Picks(logits, inputs.sample_tasks, [each.picks for each in earlier]))

    def _read_samples(self, loaded: _Loaded, rounds: Sequence[_Round]) -> list[Sample]:
        return [sample for each in rounds for sample in each.picks.read()]

    def backprop(
        self, training: TrainingSpec, adapter: Mapping[int, Sequence[LoraPair]], pause: Callable[[], None]
    ) -> MlxBackprop:
        check_trainable(self.spec.model)
        model = self._open().model
        assert isinstance(model, MlxModel)
        return MlxBackprop(self.spec, model, training, adapter, pause)

    def _release(self) -> None:
        self._device.release(self.spec)

    def warm_up(self) -> None:
        """A GPU builds each kernel when it first meets it."""
        hidden = self.spec.model.architecture.hidden
        token = np.zeros(1, np.int32)
        self.forward([Span(0, 0, 1)], token if self.spec.is_first else np.zeros((1, hidden), np.float32), [0], token)
        self.free(0)
        if self.spec.has_head and self.spec.rank == 0:
            logits = mx.zeros((1, self.spec.model.architecture.vocabulary))
            Picks(logits, [SampleTask(0, 0, Sampling(top_p=0.5))]).read()


def _upload(values: NDArray[Any]) -> mx.array:
    return mx.array(np.require(values, requirements=["ALIGNED", "WRITEABLE"]))
