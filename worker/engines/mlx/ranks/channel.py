"""What a worker and the process of its rank say to each other. Every call gets one answer, after any progress."""

import socket
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardctl.shared.errors import Failure
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.steps import Span

_SIZE = struct.Struct("<Q")


class Array(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    content: memoryview

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Array":
        return cls(values.dtype.str, values.shape, values.ravel().view(np.uint8).data)

    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class _Message(Struct, frozen=True, tag=True):
    pass


class Join(_Message, frozen=True):
    rank: int
    addresses: list[str]


class Load(_Message, frozen=True):
    spec: ShardSpec


class Forward(_Message, frozen=True):
    spans: list[Span]
    inputs: Array
    logit_rows: list[int]


class Fork(_Message, frozen=True):
    handle: int
    parent: int
    length: int


class Truncate(_Message, frozen=True):
    handle: int
    length: int


class Free(_Message, frozen=True):
    handle: int


class Done(_Message, frozen=True):
    """`lengths` are those of the shard's sequences afterwards."""

    lengths: dict[int, int] = {}
    output: Array | None = None


class Progressed(_Message, frozen=True):
    progress: Progress


class Refused(_Message, frozen=True):
    """The shard raised ValueError, and is as it was."""

    reason: str


class Failed(_Message, frozen=True):
    failure: Failure


Call = Join | Load | Forward | Fork | Truncate | Free
Answer = Done | Progressed | Refused | Failed

_Heard = TypeVar("_Heard", bound=_Message)


class Channel(Generic[_Heard]):
    """Calls `while_waiting` whenever the socket times out. Raises OSError once the other end has gone."""

    def __init__(self, link: socket.socket, heard: Any, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._link = link
        self._decoder: msgspec.msgpack.Decoder[_Heard] = msgspec.msgpack.Decoder(heard)
        self._while_waiting = while_waiting

    def send(self, message: Call | Answer) -> None:
        data = bytearray(_SIZE.size)
        msgspec.msgpack.Encoder().encode_into(message, data, _SIZE.size)
        _SIZE.pack_into(data, 0, len(data) - _SIZE.size)
        self._transfer(self._link.send, data)

    def receive(self) -> _Heard:
        (size,) = _SIZE.unpack(self._transfer(self._link.recv_into, bytearray(_SIZE.size)))
        return self._decoder.decode(self._transfer(self._link.recv_into, bytearray(size)))

    def close(self) -> None:
        self._link.close()

    def _transfer(self, move: Callable[[memoryview], int], data: bytearray) -> bytearray:
        rest = memoryview(data)
        while rest:
            try:
                moved = move(rest)
            except TimeoutError:
                self._while_waiting()
                continue
            if not moved:
                raise ConnectionResetError
            rest = rest[moved:]
        return data
