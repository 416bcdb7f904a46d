"""What a worker needs from an engine."""

from dataclasses import dataclass
from typing import Protocol

from shardctl.shared.model import ServedDtype, ShardSpec
from shardctl.shared.progress import OnProgress
from shardctl.worker.core.shard import Shard
from shardctl.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Device:
    """`name` is what `--device` takes."""

    engine: str
    name: str
    description: str
    is_accelerator: bool = False


class Engine(Protocol):
    """Made on one thread and then used on another."""

    name: str
    device: str
    families: tuple[str, ...]
    dtypes: tuple[ServedDtype, ...]
    numerics: int
    """Goes up whenever a change to the engine alters any bit of its results."""

    @property
    def memory_bytes(self) -> int | None:
        """What its device can hold, or None if it computes in the machine's own memory. Raises if that is unknown."""

    def load(self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> Shard:
        """Return a shard that is compiled and ready. `on_progress` may raise, to abandon the load."""
