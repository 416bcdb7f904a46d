"""What an engine needs from the other ranks of a tensor-parallel stage."""

from typing import Protocol

from shardctl.shared.protocol.codec import Frame


class Communicator(Protocol):
    """Every rank makes the same calls in the same order. Each raises LinkError once the group is broken or given up."""

    hosts: tuple[str, ...]
    """The IP address of each rank."""

    def exchange(self, data: Frame) -> list[Frame]:
        """Return every rank's data, in their order."""

    def gather(self, data: Frame) -> list[Frame]:
        """The same for rank 0. The others get nothing."""

    def check(self) -> None:
        """For an engine that waits by other means to call every so often."""

    def close(self) -> None: ...
