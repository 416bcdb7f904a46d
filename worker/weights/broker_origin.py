"""A checkpoint by way of the broker, for a worker that has neither its folder nor a way to the Hub."""

import secrets
import time
from collections.abc import Callable, Generator

import msgspec
import zmq

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import TransientError
from shardctl.shared.errors import ModelError, OverloadedError
from shardctl.shared.models.spec import Source
from shardctl.shared.net.transport import BrokerLink, Dialer, receive, send
from shardctl.shared.protocol.codec import decode_for_worker
from shardctl.shared.protocol.messages import Fetch, Fetched, Refused

_POLL_MS = 100
# Enough for the largest answer over a slow link.
_ANSWER_SECONDS = 120.0


class Relay:
    """Connects when first needed. `while_waiting` may raise, to give the wait up."""

    def __init__(self, dialer: Dialer, source: Source, while_waiting: Callable[[], None]) -> None:
        self._dialer = dialer
        self._source = source
        self._while_waiting = while_waiting
        self._line: BrokerLink | None = None

    def manifest(self) -> Manifest:
        return msgspec.json.decode(self._ask(None, 0, 0), type=Manifest)

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        while start < end:
            piece = self._ask(name, start, end)
            start += len(piece)
            yield piece

    def close(self) -> None:
        if self._line:
            self._line.close()
        self._line = None

    def _ask(self, file: str | None, start: int, end: int) -> bytes:
        line = self._line = self._line or BrokerLink(self._dialer)
        fetch, deadline = (
            Fetch(secrets.token_hex(8), self._source, file, start, end),
            time.monotonic() + _ANSWER_SECONDS,
        )
        send(line.socket, fetch)
        while not line.poll_disconnected() and time.monotonic() < deadline:
            line.socket.poll(_POLL_MS, zmq.POLLIN)
            for header, *payloads in receive(line.socket):
                match decode_for_worker(header):
                    case Fetched(fetch.id) if payloads:
                        return payloads[0]
                    case Refused(failure):
                        raise (TransientError if failure.code == OverloadedError.code else ModelError)(failure.message)
            self._while_waiting()
        self.close()
        raise TransientError(f"The broker stopped sending the weights of {self._source.location}.")
