"""The pass through a shard's layers."""

from collections.abc import Callable, Mapping, Sequence

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec
from shardctl.worker.engines.cpu.thread_pool import ThreadPool
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.training.backprop import Floats, ForwardResult, LoraPair, PackedExamples


class CpuBackprop:
    """The cpu engine's `Backprop`."""

    def __init__(
        self,
        spec: ShardSpec,
        weights: Mapping[str, MappedWeights],
        pool: ThreadPool,
        training: TrainingSpec,
        adapter: Mapping[int, Sequence[LoraPair]],
        pause: Callable[[], None],
    ) -> None:
        raise NotImplementedError

    def forward(self, examples: PackedExamples, hidden: Floats | None, is_training: bool) -> ForwardResult:
        raise NotImplementedError

    def backward(self, tape: object, gradient: Floats | None) -> Floats | None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError
