"""What a worker needs from an engine."""

from dataclasses import dataclass
from typing import Literal, Protocol

from shardctl.shared.models.spec import ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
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
    rank_links: Literal["ours", "unencrypted"] | None
    """What its tensor-parallel ranks send their activations over, if it has any."""
    numerics: int
    """Goes up whenever a change to the engine alters any bit of its results."""

    @property
    def memory_bytes(self) -> int | None:
        """What its device can hold, or None if it computes in the machine's own memory. Raises if that is unknown."""

    def measure(self) -> Speeds:
        """Its memory bandwidth and its arithmetic, within a second or so."""

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: Communicator | None
    ) -> Shard:
        """Return a shard that is compiled and ready. `on_progress` may raise, to abandon the load.

        A spec with several ranks comes with their group, which the shard closes. Only rank 0's results are used.
        """
