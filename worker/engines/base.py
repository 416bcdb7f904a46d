"""What a worker needs from an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from shardctl.shared.errors import WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Support
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.core.shard import Shard
from shardctl.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Device:
    """A processor or an accelerator that an engine has found."""

    engine: str
    name: str  # as `--device` takes it
    description: str
    is_accelerator: bool = False
    has_own_memory: bool = False  # beside the machine's, so that the processor can hold what it cannot


class Engine(Protocol):
    """A way to compute shards on one device. It is made on one thread and then used on another."""

    name: str
    device: str
    support: Support  # what it declares to the broker: its package's `SUPPORT`
    has_unencrypted_ranks: bool  # its tensor-parallel ranks talk over links of its own, in the clear
    numerics: int  # goes up whenever a change to the engine alters any bit of its results

    @property
    def memory_bytes(self) -> int | None:
        """What its device can hold, or None if it computes in the machine's own memory. Raises if that is unknown."""

    def measure(self) -> Speeds:
        """Its memory bandwidth and its arithmetic, within a second or so."""

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: Communicator | None
    ) -> Shard:
        """Return a shard that is compiled and ready. `on_progress` may raise, to abandon the load.

        A spec with several ranks comes with their communicator, which the shard closes. Only rank 0's results are used.
        """


@runtime_checkable
class RemovableEngine(Protocol):
    """An engine whose device can be lost for good. A worker asks it after each failure, and leaves if so."""

    def check_device(self) -> None:
        """Raise WorkerError if the device no longer works."""


@contextmanager
def importing(engine: str) -> Iterator[None]:
    """Around the import of an engine's libraries, which can be installed and still broken."""
    try:
        yield
    except (ImportError, OSError) as error:
        raise WorkerError(
            f"The {engine} engine is installed, but cannot be loaded: {error}. "
            f"In shardctl's folder, run: pip install '.[{engine}]'"
        ) from None
