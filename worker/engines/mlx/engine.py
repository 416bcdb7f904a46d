"""The engine, as a worker sees it."""

from typing import Literal

from shardctl.shared.models.config import FAMILIES, MLX_FAMILIES
from shardctl.shared.models.spec import BYTES_PER_WEIGHT, ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.core.shard import Shard
from shardctl.worker.engines.mlx import benchmark
from shardctl.worker.engines.mlx.hardware import Hardware
from shardctl.worker.engines.mlx.ranks.proxy import load_rank
from shardctl.worker.engines.mlx.shard import load_shard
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
        return benchmark.measure(self._hardware)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: Communicator | None
    ) -> Shard:
        layers = spec.model.architecture.layer_count
        if not 0 <= spec.start <= spec.end <= layers:
            raise ValueError(f"A model of {layers} layers has no layers {spec.start} to {spec.end}.")
        if group:
            return load_rank(spec, checkpoint, self.device, on_progress, group)
        return load_shard(spec, checkpoint, self._hardware, on_progress)
