"""Vision towers. They run on the processor, whatever engine has the language model."""

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.worker.core.shard import TileEncoder
from shardctl.worker.weights.checkpoint import Checkpoint


def load_tower(spec: ShardSpec, checkpoint: Checkpoint, threads: int, on_progress: OnProgress) -> TileEncoder:
    """Load the tower of a shard that has one, and compile all that a tile needs."""
    from shardctl.worker.engines.cpu.vision.tile_encoder import CpuTileEncoder  # other shards need not wait for Numba

    assert spec.tower
    return CpuTileEncoder(spec.tower, checkpoint, threads, on_progress)
