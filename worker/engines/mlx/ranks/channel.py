"""What a worker and the process of its rank say to each other. Every call gets one reply, after any progress."""

import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardctl.shared.errors import Failure
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.steps import CacheOperation, Sample, Span, TileRows
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.engines.common.pictures import PictureInputs

_SIZE = struct.Struct("<Q")


class WireArray(Struct, frozen=True):
    """A NumPy array in a message."""

    dtype: str
    shape: tuple[int, ...]
    content: memoryview

    @classmethod
    def of(cls, values: NDArray[Any]) -> "WireArray":
        return cls(values.dtype.str, values.shape, values.ravel().view(np.uint8).data)

    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class _Message(Struct, frozen=True, tag=True):
    pass


class JoinCall(_Message, frozen=True):
    """The first call: form MLX's ring with the other ranks."""

    rank: int
    addresses: list[str]  # of all ranks, in order


class LoadCall(_Message, frozen=True):
    """The second call: load the shard, whose tensors the worker has fetched."""

    spec: ShardSpec


class ForwardCall(_Message, frozen=True):
    """A call of the shard's `forward`."""

    spans: list[Span]
    inputs: WireArray
    logit_rows: list[int]
    tokens: WireArray | None
    tile_rows: list[TileRows]
    rope_positions: WireArray | None

    @classmethod
    def of(
        cls,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: NDArray[np.int32] | None,
        pictures: PictureInputs,
    ) -> "ForwardCall":
        return cls(
            spans=list(spans),
            inputs=WireArray.of(inputs),
            logit_rows=list(logit_rows),
            tokens=None if tokens is None else WireArray.of(tokens),
            tile_rows=list(pictures.tile_rows),
            rope_positions=None if pictures.rope_positions is None else WireArray.of(pictures.rope_positions),
        )


class SampleCall(_Message, frozen=True):
    """A call of the shard's `step`, on the stage that samples."""

    forward: ForwardCall
    tasks: list[SampleTask]


class CallDone(_Message, frozen=True):
    """The reply to a call that succeeded."""

    lengths: dict[int, int] = {}  # of the shard's sequences afterwards
    output: WireArray | None = None  # of a `ForwardCall`
    samples: list[Sample] = []  # of a `SampleCall`, on the first rank


class CallProgress(_Message, frozen=True):
    """A report on a load that is still going on."""

    progress: Progress


class CallRefused(_Message, frozen=True):
    """The reply when the shard raised ValueError, and is as it was."""

    reason: str


class CallFailed(_Message, frozen=True):
    """The reply after which the process ends."""

    failure: Failure


Call = JoinCall | LoadCall | ForwardCall | SampleCall | CacheOperation
Reply = CallDone | CallProgress | CallRefused | CallFailed

_Incoming = TypeVar("_Incoming", bound=Struct)


class Channel(Generic[_Incoming]):
    """One end of the socket between a worker and its rank's process. It raises OSError once the other has gone."""

    def __init__(self, link: socket.socket, incoming: Any, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._link = link
        self._decoder: msgspec.msgpack.Decoder[_Incoming] = msgspec.msgpack.Decoder(incoming)
        self._while_waiting = while_waiting  # called whenever the socket times out

    def send(self, message: Call | Reply) -> None:
        data = bytearray(_SIZE.size)
        msgspec.msgpack.Encoder().encode_into(message, data, _SIZE.size)
        _SIZE.pack_into(data, 0, len(data) - _SIZE.size)
        self._transfer(self._link.send, data)

    def receive(self) -> _Incoming:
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
