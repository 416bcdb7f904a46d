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
    """Work that is too slow for the routing loop, and what to do with its outcome."""

    work: Callable[[], _Result]  # runs on another thread
    done: Callable[[_Result], None]  # this or `failed` then runs on the routing loop
    failed: Callable[[ShardctlError], None]
    is_transfer: bool = False  # it may wait for the network, so it must not take a thread that prompts need


@dataclass
class Outbox:
    """The messages to send and the jobs to start, collected since the core last settled.

    Sends go before publications: a worker that waits for its step costs more than a client that waits for a token.
    """

    sends: list[tuple[Peer, Message, Frame | None]] = field(default_factory=list)
    publications: list[tuple[bytes, Message]] = field(default_factory=list)
    jobs: list[Job[Any]] = field(default_factory=list)

    def send(self, peer: Peer, message: Message, payload: Frame | None = None) -> None:
        self.sends.append((peer, message, payload))

    def publish(self, topic: bytes, message: Message) -> None:
        self.publications.append((topic, message))

    def run(self, job: Job[Any]) -> None:
        self.jobs.append(job)

    def take(self) -> "Outbox":
        """Return all that has been collected, and start afresh."""
        taken = Outbox(self.sends, self.publications, self.jobs)
        self.sends = []
        self.publications = []
        self.jobs = []
        return taken
