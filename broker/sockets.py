"""The broker's two sockets. Neither ever blocks."""

import contextlib
import errno
import socket
import sys
from collections.abc import Callable, Iterator

import zmq

from shardctl.broker.core.outbox import Peer
from shardctl.shared.errors import BrokerError
from shardctl.shared.net.address import Address
from shardctl.shared.net.transport import MORE, NOBLOCK, Context, Monitor, Socket, keep_alive
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES, Frame, encode
from shardctl.shared.protocol.messages import TOPIC_BYTES, Message

_BATCH = 256
_QUEUED_FROM_A_PEER = 16
_QUEUED_FOR_A_PEER = 8192
_FREE_PORT_ATTEMPTS = 50


class Router:
    """Where workers and clients connect. It knows who each peer is, and tells `on_gone` when one has gone."""

    def __init__(self, context: Context, on_gone: Callable[[Peer], None]) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.router_mandatory = 1
        self.socket.maxmsgsize = MAX_FRAME_BYTES
        self.socket.rcvhwm, self.socket.sndhwm = _QUEUED_FROM_A_PEER, _QUEUED_FOR_A_PEER
        self.monitor = Monitor(self.socket, zmq.EVENT_DISCONNECTED)
        self._on_gone = on_gone
        self._user_ids: dict[Peer, str] = {}
        # A list, since a message can be read after its connection closed and the descriptor went to another.
        self._by_descriptor: dict[int, list[Peer]] = {}

    def receive(self) -> Iterator[tuple[Peer, str, bytes, list[Frame]]]:
        """Yield the waiting messages: the peer, the user id that its key gave it, the header and the payloads."""
        recv = self.socket.recv
        for _ in range(_BATCH):
            try:
                peer = Peer(recv(NOBLOCK))
            except zmq.Again:
                return
            frame = header = recv(copy=False)
            payloads: list[Frame] = []
            while frame.more:
                frame = recv(copy=False)
                payloads.append(frame.buffer)
            if peer not in self._user_ids:
                self._meet(peer, header)
            yield peer, self._user_ids[peer], header.bytes, payloads

    def send(self, peer: Peer, message: Message, payload: Frame | None) -> None:
        try:
            self.socket.send(peer, NOBLOCK | MORE)
        except zmq.ZMQError:  # gone, or it has not read for so long that it may as well be
            self._on_gone(peer)
            return
        if payload is None:
            self.socket.send(encode(message), NOBLOCK)
        else:
            self.socket.send(encode(message), NOBLOCK | MORE)
            self.socket.send(payload, NOBLOCK)

    def notice_departures(self) -> None:
        for _, descriptor in self.monitor.events():
            for peer in self._by_descriptor.pop(descriptor, ()):
                del self._user_ids[peer]
                self._on_gone(peer)

    def _meet(self, peer: Peer, header: zmq.Frame) -> None:
        self.notice_departures()  # or the news of its descriptor's last holder would be taken for its own
        self._by_descriptor.setdefault(int(header.get(zmq.SRCFD)), []).append(peer)
        self._user_ids[peer] = ""
        with contextlib.suppress(zmq.ZMQError):  # there is none without keys
            self._user_ids[peer] = str(header.get("User-Id"))


class Publisher:
    """The token streams. Topics are prefixes, so only a whole one is granted, and only its owner can guess that."""

    def __init__(self, context: Context) -> None:
        self.socket = context.socket(zmq.XPUB)
        self.socket.xpub_manual = 1
        self.socket.maxmsgsize = 1024
        self._is_in_step = True

    def publish(self, topic: bytes, message: Message) -> None:
        """Dropped if the reader is far behind; it asks again for what it missed."""
        self.socket.send(topic, NOBLOCK | MORE)
        self.socket.send(encode(message), NOBLOCK)

    def grant_subscriptions(self) -> int:
        """Return how many frames were dropped."""
        dropped = 0
        for _ in range(_BATCH):
            try:
                frame = self.socket.recv(NOBLOCK)
            except zmq.Again:
                self._is_in_step = True
                break
            # A grant goes to the sender of the last frame, but any other kind of frame makes libzmq lose track of who
            # that is until its queue is empty. An owner that is passed over subscribes again.
            self._is_in_step &= frame[:1] in (b"\x00", b"\x01")
            if self._is_in_step and frame[0] == 1 and len(frame) == 1 + TOPIC_BYTES:
                self.socket.subscribe(frame[1:])
            else:
                dropped += frame[:1] != b"\x00"
        return dropped


def bind(router: Socket, publisher: Socket, address: Address) -> Address:
    """Listen on a port and the next. Port 0 finds a free pair."""
    for _ in range(_FREE_PORT_ATTEMPTS if address.port == 0 else 0):
        with contextlib.suppress(_PortInUseError):
            return _bind_pair(router, publisher, address)
    return _bind_pair(router, publisher, address)


def room_for_clients(wanted: int) -> int:
    """Raise the limit on open files as far as that many clients need, and return how many it allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * wanted  # two for each, and as many again for workers and for those who are being refused
    if 0 <= soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard) if hard >= 0 else needed, hard))
        return min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    return wanted


class _PortInUseError(BrokerError):
    pass


def _bind_pair(router: Socket, publisher: Socket, address: Address) -> Address:
    bound = _bind(router, address)
    try:
        _bind(publisher, bound.stream)
    except BrokerError:
        router.unbind(router.getsockopt_string(zmq.LAST_ENDPOINT))
        raise
    return bound


def _bind(listener: Socket, address: Address) -> Address:
    try:
        # ZeroMQ binds to numbers only. IPv4 comes first, as it does for those who connect.
        numeric = Address(str(min(socket.getaddrinfo(address.host, None))[4][0]), address.port)
        listener.ipv6 = numeric.is_ipv6
        # With or without keys, a domain shuts out ZMTP 1.0, which has no greeting: a web page's request can pass as it.
        listener.zap_domain = b"shardctl"
        keep_alive(listener)
        listener.bind(numeric.endpoint)
    except (OSError, UnicodeError, zmq.ZMQError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise _PortInUseError(
                f"Port {address.port} on {address.host} is in use. Stop what uses it, or choose another --port "
                "(the broker takes that port and the next)."
            ) from None
        reason = zmq.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else "no such host"
        raise BrokerError(f"The broker cannot listen on {address}: {reason}. Check --host and --port.") from None
    return Address(address.host, int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))
