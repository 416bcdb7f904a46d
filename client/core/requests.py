"""Something asked of the broker and not yet answered."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from shardctl.shared.errors import ShardctlError
from shardctl.shared.protocol.messages import AdminCommand, GetStatus, Message, StatusReply
from shardctl.shared.protocol.status import PlanReport, Status


class PendingRequest(ABC):
    """`on_change` is called, on the connection's thread, whenever there is something new to read."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.timeout = self.deadline = math.inf
        # How often a large prompt has been sent since the broker last answered it.
        self.uploads = 0
        self.error: ShardctlError | None = None
        self.on_change: Callable[[], None] = lambda: None

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    @abstractmethod
    def submission(self) -> tuple[Message, bytes | None]:
        """What to send, at first and again on each new connection."""

    def fail(self, error: ShardctlError) -> None:
        self.error = error
        self.on_change()


AnyRequest = TypeVar("AnyRequest", bound=PendingRequest)


class ControlRequest(PendingRequest):
    """A question that may safely be asked twice. The answer is the cluster's status."""

    def __init__(self, message: GetStatus | AdminCommand) -> None:
        super().__init__(message.id)
        self._message = message
        self._status: Status | None = None
        self.plan: PlanReport | None = None

    @property
    def is_over(self) -> bool:
        return self._status is not None or self.error is not None

    def submission(self) -> tuple[Message, None]:
        return self._message, None

    def answer(self, reply: StatusReply) -> None:
        self.plan, self._status = reply.plan, reply.status
        self.on_change()

    def result(self) -> Status:
        if self._status is None:
            raise self.error or ShardctlError("The broker has not answered.")
        return self._status
