"""The engine, as a worker sees it."""

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.core.shard import Shard
from shardctl.worker.engines.common.checks import check_layers
from shardctl.worker.engines.mlx import SUPPORT, benchmark
from shardctl.worker.engines.mlx.hardware import MlxDevice
from shardctl.worker.engines.mlx.ranks.proxy import load_rank
from shardctl.worker.engines.mlx.shard import load_shard
from shardctl.worker.weights.checkpoint import Checkpoint


class MlxEngine:
    """The engine for Apple silicon."""

    name = "mlx"
    support = SUPPORT
    has_unencrypted_ranks = True
    numerics = 3

    def __init__(self, device: MlxDevice) -> None:
        self.device = device.name
        self.memory_bytes = device.memory_bytes()
        self._mlx_device = device

    def measure(self) -> Speeds:
        return benchmark.measure(self._mlx_device)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: Communicator | None
    ) -> Shard:
        check_layers(spec)
        if communicator:
            return load_rank(spec, checkpoint, self.device, on_progress, communicator)
        return load_shard(spec, checkpoint, self._mlx_device, on_progress)
