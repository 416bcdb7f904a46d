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

# So many are read at once, so that a flood cannot keep the loop from its other work.
_MESSAGES_PER_READ = 256
_QUEUED_FROM_A_PEER = 16
_QUEUED_FOR_A_PEER = 8192
_FREE_PORT_ATTEMPTS = 50
# The first byte of a frame from a subscriber.
_UNSUBSCRIBE = b"\x00"
_SUBSCRIBE = b"\x01"
# Two for each client, and as many again for workers and for clients that are being refused.
_FILES_PER_CLIENT = 4


class RouterSocket:
    """The ROUTER socket that workers and clients connect to. It knows each peer's key, and notices when one leaves."""

    def __init__(self, context: Context, on_disconnect: Callable[[Peer], None]) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.router_mandatory = 1
        self.socket.maxmsgsize = MAX_FRAME_BYTES
        self.socket.rcvhwm = _QUEUED_FROM_A_PEER
        self.socket.sndhwm = _QUEUED_FOR_A_PEER
        self.monitor = Monitor(self.socket, zmq.EVENT_DISCONNECTED)
        self._on_disconnect = on_disconnect
        self._user_ids: dict[Peer, str] = {}
        # A list, since a message can be read after its connection closed and the descriptor went to another.
        self._by_descriptor: dict[int, list[Peer]] = {}

    def receive(self) -> Iterator[tuple[Peer, str, bytes, list[Frame]]]:
        """Yield the waiting messages: the peer, the user id that its key gave it, the header and the payloads."""
        recv = self.socket.recv
        for _ in range(_MESSAGES_PER_READ):
            try:
                peer = Peer(recv(NOBLOCK))
            except zmq.Again:
                return
            header = recv(copy=False)
            payloads: list[Frame] = []
            frame = header
            while frame.more:
                frame = recv(copy=False)
                payloads.append(frame.buffer)
            if peer not in self._user_ids:
                self._register(peer, header)
            yield peer, self._user_ids[peer], header.bytes, payloads

    def send(self, peer: Peer, message: Message, payload: Frame | None) -> None:
        try:
            self.socket.send(peer, NOBLOCK | MORE)
        except zmq.ZMQError:  # gone, or it has not read for so long that it may as well be
            self._on_disconnect(peer)
            return
        if payload is None:
            self.socket.send(encode(message), NOBLOCK)
        else:
            self.socket.send(encode(message), NOBLOCK | MORE)
            self.socket.send(payload, NOBLOCK)

    def read_disconnections(self) -> None:
        for _, descriptor in self.monitor.events():
            for peer in self._by_descriptor.pop(descriptor, ()):
                del self._user_ids[peer]
                self._on_disconnect(peer)

    def _register(self, peer: Peer, header: zmq.Frame) -> None:
        # Descriptors are reused, and the disconnection of this one's last holder must not be taken for the new peer's.
        self.read_disconnections()
        self._by_descriptor.setdefault(int(header.get(zmq.SRCFD)), []).append(peer)
        self._user_ids[peer] = ""
        with contextlib.suppress(zmq.ZMQError):  # there is none without keys
            self._user_ids[peer] = str(header.get("User-Id"))


class PublisherSocket:
    """The XPUB socket that carries the token streams, under a secret topic for each client.

    A subscription matches by prefix, so only one to a whole topic is granted.
    """

    def __init__(self, context: Context) -> None:
        self.socket = context.socket(zmq.XPUB)
        self.socket.xpub_manual = 1
        self.socket.maxmsgsize = 1024
        self._knows_sender = True  # see `grant_subscriptions`

    def publish(self, topic: bytes, message: Message) -> None:
        """Dropped if the reader is far behind; it asks again for what it missed."""
        self.socket.send(topic, NOBLOCK | MORE)
        self.socket.send(encode(message), NOBLOCK)

    def grant_subscriptions(self) -> int:
        """Grant the subscriptions that are waiting, and return how many other frames were dropped."""
        dropped = 0
        for _ in range(_MESSAGES_PER_READ):
            try:
                frame = self.socket.recv(NOBLOCK)
            except zmq.Again:
                self._knows_sender = True
                break
            # A grant goes to the sender of the last frame, but any other kind of frame makes libzmq lose track of who
            # that is until its queue is empty. An owner that is passed over subscribes again.
            kind = frame[:1]
            topic = frame[1:]
            if kind not in (_SUBSCRIBE, _UNSUBSCRIBE):
                self._knows_sender = False
            if self._knows_sender and kind == _SUBSCRIBE and len(topic) == TOPIC_BYTES:
                self.socket.subscribe(topic)
            elif kind != _UNSUBSCRIBE:
                dropped += 1
        return dropped


def bind(router: Socket, publisher: Socket, address: Address) -> Address:
    """Listen on a port and the next. Port 0 finds a free pair."""
    if address.port == 0:
        for _ in range(_FREE_PORT_ATTEMPTS):
            with contextlib.suppress(_PortInUseError):
                return _bind_pair(router, publisher, address)
    return _bind_pair(router, publisher, address)


def room_for_clients(wanted: int) -> int:
    """Raise the limit on open files as far as that many clients need, and return how many it allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES_PER_CLIENT * wanted
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(wanted, soft // _FILES_PER_CLIENT)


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
        *_, socket_address = min(socket.getaddrinfo(address.host, None))
        numeric = Address(str(socket_address[0]), address.port)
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
    _, _, port = listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")
    return Address(address.host, int(port))
