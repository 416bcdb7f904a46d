"""What an engine needs from the other ranks of a tensor-parallel stage."""

from typing import Protocol

from shardctl.shared.protocol.codec import Frame


class Communicator(Protocol):
    """The collective operations between the ranks of one stage.

    Every rank makes the same calls in the same order. Each raises LinkError once a link has broken, or the broker no
    longer wants these ranks.
    """

    hosts: tuple[str, ...]  # the IP address of each rank

    def exchange(self, data: Frame) -> list[Frame]:
        """An all-gather: return every rank's data, in the order of the ranks."""

    def gather(self, data: Frame) -> list[Frame]:
        """Return every rank's data on rank 0, and an empty list on the others."""

    def check(self) -> None:
        """Raise if the ranks are no longer wanted. An engine that waits by other means calls it every so often."""

    def close(self) -> None: ...
