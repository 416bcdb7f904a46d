"""Direct links between the ranks of a stage: TCP, with every message sealed under a key from the broker.

ZeroMQ's hand-overs between threads would cost more than the arithmetic between two all-reduces.
"""

import os
import select
import selectors
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from shardctl.shared.errors import LinkError
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Rendezvous

# Longer than a heartbeat may be late, so that a frozen rank is found out before its link is.
LINK_SECONDS = 6.5
# A rank that does not call or answer may be in a long step of another model.
_BUSY_SECONDS = 120.0

_POLL_SECONDS = 0.05
# Ranks do the same work, so the wait is usually shorter than going to sleep and waking up.
_SPIN_SECONDS = 0.002
_LARGEST_MESSAGE = 1 << 28
_SIZE = struct.Struct("<I")
# Sender, receiver and a count. A key serves one meeting only, so no nonce comes twice.
_NONCE = struct.Struct("<HHQ")
_GREETING_BYTES = 2 + 16


class _Link:
    """To one other rank. The greeting was message 0 in each direction."""

    def __init__(self, connection: socket.socket, cipher: AESGCM, rank: int, peer: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.peer, self._rank, self._cipher = connection, peer, rank, cipher
        self._sent = self._received = 0
        self.unsent = memoryview(b"")
        self._arrived = bytearray()

    def post(self, data: Frame) -> None:
        self._sent += 1
        sealed = self._cipher.encrypt(_NONCE.pack(self._rank, self.peer, self._sent), data, None)
        self.unsent = memoryview(_SIZE.pack(len(sealed)) + sealed)

    def push(self) -> None:
        with suppress(BlockingIOError):
            self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def pull(self) -> bytes | None:
        """The next message, once all of it is there."""
        while (end := self._end_of_message()) is None:
            try:
                piece = self.socket.recv(1 << 18)
            except BlockingIOError:
                return None
            if not piece:
                raise ConnectionResetError("it hung up")
            self._arrived += piece
        sealed = self._arrived[_SIZE.size : end]
        del self._arrived[:end]
        self._received += 1
        return self._cipher.decrypt(_NONCE.pack(self.peer, self._rank, self._received), sealed, None)

    def _end_of_message(self) -> int | None:
        if len(self._arrived) < _SIZE.size:
            return None
        size: int = _SIZE.unpack_from(self._arrived)[0]
        if size > _LARGEST_MESSAGE:
            raise InvalidTag
        return _SIZE.size + size if len(self._arrived) >= _SIZE.size + size else None


class TcpMesh:
    """Listens, on the interface that leads to the broker, only until it has met the others.

    `is_wanted` says whether the broker still counts on this group.
    """

    def __init__(self, host: str, rank: int, is_wanted: Callable[[], bool]) -> None:
        self.hosts: tuple[str, ...] = ()
        self._rank = rank
        self._is_wanted = is_wanted
        self._links: dict[int, _Link] = {}
        try:
            self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise LinkError(f"Rank {rank} cannot listen on {host}: {error.strerror}.") from None
        self.address = str(Address(host, self._listener.getsockname()[1]))

    def meet(self, meeting: Rendezvous, while_waiting: Callable[[], None]) -> None:
        """Each rank calls those before it. Both ends greet, and so prove that they have the key."""
        cipher, addresses = AESGCM(meeting.key), list(map(Address.parse, meeting.addresses))
        self.hosts = tuple(address.host for address in addresses)
        began, calling = time.monotonic(), dict[int, socket.socket]()
        with self._listener, selectors.DefaultSelector() as waiting:
            waiting.register(self._listener, selectors.EVENT_READ)
            try:
                while missing := [rank for rank in range(len(addresses)) if rank not in (self._rank, *self._links)]:
                    for peer in (peer for peer in missing if peer < self._rank and peer not in calling):
                        if connection := self._call(addresses[peer], peer, cipher):
                            calling[peer] = connection
                            waiting.register(connection, selectors.EVENT_READ, bytearray())
                    for peer in missing:
                        is_unreachable = peer < self._rank and (peer not in calling or calling[peer].fileno() < 0)
                        if time.monotonic() - began > (LINK_SECONDS if is_unreachable else _BUSY_SECONDS):
                            raise LinkError(f"Rank {self._rank} at {self.address} has no link to {addresses[peer]}.")
                    self._hear_greetings(waiting, missing, cipher)
                    while_waiting()
            finally:
                for key in list(waiting.get_map().values()):
                    key.fileobj.close()  # type: ignore[union-attr]

    def exchange(self, data: Frame) -> list[Frame]:
        links = list(self._links.values())
        return self._transfer(data, links, links)

    def gather(self, data: Frame) -> list[Frame]:
        if self._rank == 0:
            return self._transfer(data, [], list(self._links.values()))
        self._transfer(data, [self._links[0]], [])
        return []

    def check(self) -> None:
        if not self._is_wanted():
            raise LinkError("The broker has given this group of ranks up.")

    def close(self) -> None:
        self._listener.close()
        for link in self._links.values():
            link.socket.close()

    def _transfer(self, data: Frame, sending: list[_Link], receiving: list[_Link]) -> list[Frame]:
        """Sends and receives by turns, or two ranks with full buffers would wait for each other."""
        found, sleepy_at = {self._rank: data}, time.perf_counter() + _SPIN_SECONDS
        for link in sending:
            link.post(data)
        try:
            while True:
                for link in sending:
                    link.push()
                for link in receiving:
                    if (message := link.pull()) is not None:
                        found[link.peer] = message
                sending = [link for link in sending if link.unsent]
                receiving = [link for link in receiving if link.peer not in found]
                if not sending and not receiving:
                    return [found[rank] for rank in sorted(found)]
                if time.perf_counter() > sleepy_at:
                    self.check()
                    select.select([k.socket for k in receiving], [k.socket for k in sending], [], _POLL_SECONDS)
                elif hasattr(os, "sched_yield"):  # ranks may have to share a core
                    os.sched_yield()
        except (OSError, InvalidTag) as error:
            raise LinkError(f"The link to rank {link.peer} broke: {str(error) or 'a message was altered'}.") from None

    def _call(self, address: Address, peer: int, cipher: AESGCM) -> socket.socket | None:
        with suppress(OSError):
            connection = socket.create_connection((address.host, address.port), timeout=1)
            connection.sendall(self._greeting(peer, cipher))
            return connection
        return None

    def _hear_greetings(self, waiting: selectors.BaseSelector, missing: list[int], cipher: AESGCM) -> None:
        """Whoever else calls is hung up on, and holds nobody up."""
        for key, _ in waiting.select(_POLL_SECONDS):
            connection, heard = key.fileobj, key.data
            assert isinstance(connection, socket.socket)
            if heard is None:
                with suppress(OSError):
                    waiting.register(connection.accept()[0], selectors.EVENT_READ, bytearray())
                continue
            with suppress(OSError, InvalidTag):
                heard += (piece := connection.recv(_GREETING_BYTES - len(heard)))
                if piece and len(heard) < _GREETING_BYTES:
                    continue
                peer = int.from_bytes(heard[:2], "little")
                cipher.decrypt(_NONCE.pack(peer, self._rank, 0), heard[2:], None)
                if peer in missing and peer not in self._links:
                    if peer > self._rank:
                        connection.sendall(self._greeting(peer, cipher))
                    self._links[peer] = _Link(connection, cipher, self._rank, peer)
            waiting.unregister(connection)
            if not any(link.socket is connection for link in self._links.values()):
                connection.close()

    def _greeting(self, peer: int, cipher: AESGCM) -> bytes:
        return self._rank.to_bytes(2, "little") + cipher.encrypt(_NONCE.pack(self._rank, peer, 0), b"", None)
