"""What the core wants done. The server, or a simulator, does it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NewType, TypeVar

from shardctl.shared.errors import ShardctlError
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Message

# One connection. A peer that reconnects is a new one.
Peer = NewType("Peer", bytes)

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Job(Generic[_Result]):
    """Slow work. `work` runs away from the routing loop; then `done` or `failed` runs on it.

    Jobs that may wait for the network take turns among themselves, so that they never hold up a prompt.
    """

    work: Callable[[], _Result]
    done: Callable[[_Result], None]
    failed: Callable[[ShardctlError], None]
    is_transfer: bool = False


@dataclass
class Outbox:
    """Sends go first: a worker that waits for its step costs more than a reader who waits for a token."""

    sends: list[tuple[Peer, Message, Frame | None]] = field(default_factory=list)
    publications: list[tuple[bytes, Message]] = field(default_factory=list)
    jobs: list[Job[Any]] = field(default_factory=list)

    def send(self, peer: Peer, message: Message, payload: Frame | None = None) -> None:
        self.sends.append((peer, message, payload))

    def publish(self, topic: bytes, message: Message) -> None:
        self.publications.append((topic, message))

    def take(self) -> "Outbox":
        taken = Outbox(self.sends, self.publications, self.jobs)
        self.sends, self.publications, self.jobs = [], [], []
        return taken
