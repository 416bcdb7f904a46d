"""ZeroMQ sockets as workers and clients need them."""

import contextlib
import socket
from collections.abc import Iterator

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from shardctl.shared.errors import AuthenticationError
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.codec import Frame, encode
from shardctl.shared.protocol.messages import Message

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

# Plain ints, since arithmetic on pyzmq's enums costs more than sending a token.
NOBLOCK = int(zmq.NOBLOCK)
MORE = int(zmq.SNDMORE)

_REFUSALS = (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
_HANG_UPS_FOR_A_REFUSAL = 3


class Wakeup:
    """A self-pipe, with which another thread or a signal handler can end a poll."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def set(self) -> None:
        with contextlib.suppress(OSError):  # full or closed: the poll ends either way
            self._writer.send(b"!")

    def wait(self) -> None:
        zmq.select([self.fileno()], [], [])
        self.clear()

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class Monitor:
    """A ZeroMQ socket monitor. If it is left unread, or closed other than by `close`, it freezes its whole context."""

    def __init__(self, watched: Socket, events: int) -> None:
        self._watched = watched
        self.socket: Socket = watched.get_monitor_socket(events)

    def events(self) -> Iterator[tuple[int, int]]:
        """Yield the kind and the value of each event that is waiting."""
        with contextlib.suppress(zmq.Again):
            while True:
                event = recv_monitor_message(self.socket, NOBLOCK)
                yield event["event"], int(event["value"])

    def close(self) -> None:
        self._watched.disable_monitor()
        self.socket.close(linger=0)


class MechanismMismatchError(AuthenticationError):
    """One side of a connection uses keys, and the other does not."""


class Dialer:
    """A factory of sockets to one broker, with the key set. It tells a refused key from a broker that is absent."""

    def __init__(self, address: Address, key: Key | None) -> None:
        if key is None and not address.is_loopback:
            raise AuthenticationError(
                f"The broker at {address} is not on loopback, so it needs a key. Pass --key; `shardctl keys` on its "
                "machine shows them."
            )
        self.address = address
        self._key = key
        self._context: Context = zmq.Context()
        self._was_admitted = False
        self._hang_ups = 0

    def open(self, kind: int) -> Socket:
        """Return a socket that is set up but not connected."""
        opened = self._context.socket(kind)
        opened.linger = 0
        keep_alive(opened)
        opened.ipv6 = self.address.is_ipv6
        opened.sndhwm = 0  # what a peer sends is bounded by what it was asked for; a send must never block
        if self._key:
            opened.curve_serverkey = self._key.broker_public
            opened.curve_secretkey = self._key.secret
            opened.curve_publickey = public_key(self._key.secret)
        return opened

    def on_monitor_event(self, event: int) -> None:
        """Follow a connection's handshakes, and raise once they show that the key is refused."""
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._was_admitted = True
        # A broker may hang up on a wrong or missing key without a word, but so does a tunnel whose broker is not up.
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL and not self._was_admitted:
            self._hang_ups = self._hang_ups + 1 if self._peer_is_zeromq() else 0
        if event in _REFUSALS or self._hang_ups >= _HANG_UPS_FOR_A_REFUSAL:
            self._hang_ups = 0
            trouble = "refused this key, or was started without keys" if self._key else "needs a key"
            is_mismatch = event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            raise (MechanismMismatchError if is_mismatch else AuthenticationError)(
                f"The broker at {self.address} {trouble}. `shardctl keys` on its machine shows what to pass as --key."
            )

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _peer_is_zeromq(self) -> bool:
        """Whether ZeroMQ itself is at the other end. It speaks first, and begins with 0xFF."""
        try:
            with socket.create_connection((self.address.host, self.address.port), timeout=1) as probe:
                return probe.recv(1) == b"\xff"
        except OSError:
            return False


class BrokerLink:
    """One DEALER connection to the broker. It is replaced, never mended, so nothing stale crosses to the next."""

    def __init__(self, dialer: Dialer, notices_refusal: bool = False) -> None:
        """With `notices_refusal`, an absent broker causes several events a second, which must all be polled."""
        self._dialer = dialer
        self.address = dialer.address
        self.socket = dialer.open(zmq.DEALER)
        watched = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if notices_refusal:
            watched |= zmq.EVENT_CONNECT_RETRIED
        self.monitor = Monitor(self.socket, watched | sum(_REFUSALS))
        self.socket.connect(self.address.endpoint)
        self.is_up = False  # the handshake has succeeded
        self.is_refused = False  # an attempt to connect has failed

    def poll_disconnected(self) -> bool:
        """Read the monitor's events, update `is_up`, and say whether the connection was up and has ended."""
        for event, _ in self.monitor.events():
            self._dialer.on_monitor_event(event)
            if event == zmq.EVENT_DISCONNECTED and self.is_up:
                return True
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.is_up = True
            if event == zmq.EVENT_CONNECT_RETRIED:
                self.is_refused = True
        return False

    def close(self) -> None:
        self.monitor.close()
        self.socket.close()


def keep_alive(link: Socket) -> None:
    """Turn TCP keepalive on. Data sockets and token streams are silent when idle, and a NAT soon forgets those."""
    link.tcp_keepalive = 1
    link.tcp_keepalive_idle = 30
    link.tcp_keepalive_intvl = 10
    link.tcp_keepalive_cnt = 6


def public_key(secret: bytes) -> bytes:
    public: bytes = z85.decode(zmq.curve_public(z85.encode(secret)))
    return public


def send(dealer: Socket, message: Message, payload: Frame | None = None) -> None:
    """Send without blocking. A socket whose peer is gone drops the message, and the silence then has it replaced."""
    with contextlib.suppress(zmq.Again):
        if payload is None:
            dealer.send(encode(message), NOBLOCK)
        else:
            dealer.send(encode(message), NOBLOCK | MORE)
            dealer.send(payload, NOBLOCK)


def receive(source: Socket, most: int = 256) -> Iterator[list[bytes]]:
    """Yield the messages that are waiting."""
    with contextlib.suppress(zmq.Again):
        for _ in range(most):
            yield source.recv_multipart(NOBLOCK)
