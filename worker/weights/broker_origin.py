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


class BrokerOrigin:
    """The `Origin` that asks the broker for a checkpoint's bytes. It connects when first needed."""

    def __init__(self, dialer: Dialer, source: Source, while_waiting: Callable[[], None]) -> None:
        self._dialer = dialer
        self._source = source
        self._while_waiting = while_waiting  # may raise, to give the wait up
        self._link: BrokerLink | None = None

    def manifest(self) -> Manifest:
        return msgspec.json.decode(self._fetch(None, 0, 0), type=Manifest)

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        while start < end:
            piece = self._fetch(name, start, end)
            start += len(piece)
            yield piece

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _fetch(self, file: str | None, start: int, end: int) -> bytes:
        """Return the first piece of that range, or the manifest if there is no `file`."""
        if self._link is None or self._link.address != self._dialer.address:
            self.close()
            self._link = BrokerLink(self._dialer)
        link = self._link
        fetch = Fetch(secrets.token_hex(8), self._source, file, start, end)
        deadline = time.monotonic() + _ANSWER_SECONDS
        send(link.socket, fetch)
        while not link.poll_disconnected() and link.address == self._dialer.address and time.monotonic() < deadline:
            link.socket.poll(_POLL_MS, zmq.POLLIN)
            for header, *payloads in receive(link.socket):
                match decode_for_worker(header):
                    case Fetched(fetch.id) if payloads:
                        return payloads[0]
                    case Refused(failure) if failure.code == OverloadedError.code:
                        raise TransientError(failure.message)
                    case Refused(failure):
                        raise ModelError(failure.message)
            self._while_waiting()
        self.close()
        raise TransientError(f"The broker stopped sending the weights of {self._source.location}.")
