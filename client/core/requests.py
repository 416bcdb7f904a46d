"""What a client has sent to the broker and still waits for. `generation.py` has the kind that streams tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from shardctl.shared.errors import ShardctlError
from shardctl.shared.protocol.messages import (
    AdminCommand,
    Detokenize,
    GetStatus,
    GetTokenizer,
    Message,
    StatusReply,
    Train,
)
from shardctl.shared.protocol.status import Status
from shardctl.shared.protocol.training import CallResult

ControlMessage = GetStatus | Detokenize | GetTokenizer | AdminCommand


class PendingRequest(ABC):
    """A request that is sent again on each new connection, until it is answered or fails."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.timeout = math.inf
        self.deadline = math.inf
        self.uploads = 0  # how often a large prompt has been sent since the broker last answered it
        self.error: ShardctlError | None = None
        # Called on the connection's thread whenever there is something new to read.
        self.on_change: Callable[[], None] = lambda: None

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    @abstractmethod
    def submission(self) -> tuple[Message, bytes | None]:
        """Return the message and the payload to send, at first and on each new connection."""

    def fail(self, error: ShardctlError) -> None:
        self.error = error
        self.on_change()


AnyRequest = TypeVar("AnyRequest", bound=PendingRequest)


class ControlRequest(PendingRequest):
    """A query or an admin command. It is safe to send twice, and is answered with the cluster's status."""

    def __init__(self, message: ControlMessage, payload: bytes | None = None) -> None:
        super().__init__(message.id)
        self._message = message
        self._payload = payload
        self._reply: StatusReply | None = None

    @property
    def is_over(self) -> bool:
        return self._reply is not None or self.error is not None

    def submission(self) -> tuple[Message, bytes | None]:
        return self._message, self._payload

    def answer(self, reply: StatusReply) -> None:
        self._reply = reply
        self.on_change()

    def reply(self) -> StatusReply:
        if self._reply is None:
            raise self.error or ShardctlError("The broker has not answered.")
        return self._reply

    def result(self) -> Status:
        return self.reply().status


class TrainingRequest(PendingRequest):
    """A call to the connection's training job. Sent again, it finds no job, and so is never carried out twice."""

    def __init__(self, message: Train, payload: bytes) -> None:
        super().__init__(message.id)
        self._message = message
        self._payload = payload
        self._result: CallResult | None = None

    @property
    def is_over(self) -> bool:
        return self._result is not None or self.error is not None

    def submission(self) -> tuple[Train, bytes]:
        return self._message, self._payload

    def answer(self, result: CallResult) -> None:
        self._result = result
        self.on_change()

    def result(self) -> CallResult:
        if self._result is None:
            raise self.error or ShardctlError("The broker has not answered.")
        return self._result
