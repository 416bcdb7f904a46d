"""Direct links between the ranks of a stage: TCP, with every message encrypted under a key from the broker.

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
# A rank that does not dial or answer may be in a long step of another model.
_BUSY_SECONDS = 120.0

_POLL_SECONDS = 0.05
# Ranks do the same work, so the wait is usually shorter than going to sleep and waking up.
_SPIN_SECONDS = 0.002
_LARGEST_MESSAGE = 1 << 28
_SIZE = struct.Struct("<I")
# Sender, receiver and a count. A key serves one rendezvous only, so no nonce comes twice.
_NONCE = struct.Struct("<HHQ")
# The sender's rank, and the authentication tag of an empty message.
_GREETING_BYTES = 2 + 16


class _Link:
    """The connection to one other rank. The greeting was message 0 in each direction."""

    def __init__(self, connection: socket.socket, cipher: AESGCM, rank: int, peer: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.peer = peer
        self._rank = rank
        self._cipher = cipher
        self._sent = 0  # messages so far, which number the nonces
        self._received = 0
        self.unsent = memoryview(b"")
        self._arrived = bytearray()

    def enqueue(self, data: Frame) -> None:
        self._sent += 1
        ciphertext = self._cipher.encrypt(_NONCE.pack(self._rank, self.peer, self._sent), data, None)
        self.unsent = memoryview(_SIZE.pack(len(ciphertext)) + ciphertext)

    def send_some(self) -> None:
        with suppress(BlockingIOError):
            self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def try_receive(self) -> bytes | None:
        """The next message, once all of it is there."""
        while (end := self._end_of_message()) is None:
            try:
                piece = self.socket.recv(1 << 18)
            except BlockingIOError:
                return None
            if not piece:
                raise ConnectionResetError("it closed the connection")
            self._arrived += piece
        ciphertext = self._arrived[_SIZE.size : end]
        del self._arrived[:end]
        self._received += 1
        return self._cipher.decrypt(_NONCE.pack(self.peer, self._rank, self._received), ciphertext, None)

    def _end_of_message(self) -> int | None:
        if len(self._arrived) < _SIZE.size:
            return None
        size: int = _SIZE.unpack_from(self._arrived)[0]
        if size > _LARGEST_MESSAGE:
            raise InvalidTag
        return _SIZE.size + size if len(self._arrived) >= _SIZE.size + size else None


class TcpMesh:
    """A `Communicator` with a TCP connection between every two ranks.

    It listens on the interface that leads to the broker, and only until it is connected to the others.
    """

    def __init__(self, host: str, rank: int, is_wanted: Callable[[], bool]) -> None:
        self.hosts: tuple[str, ...] = ()
        self._rank = rank
        self._is_wanted = is_wanted  # whether the broker still counts on these ranks
        self._links: dict[int, _Link] = {}  # by the other's rank
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise LinkError(f"Rank {rank} cannot listen on {host}: {error.strerror}.") from None
        self.address = str(Address(host, self._listener.getsockname()[1]))

    def connect(self, rendezvous: Rendezvous, while_waiting: Callable[[], None]) -> None:
        """Each rank dials those before it. Both ends send a greeting, and so prove that they have the key."""
        cipher = AESGCM(rendezvous.key)
        addresses = [Address.parse(address) for address in rendezvous.addresses]
        self.hosts = tuple(address.host for address in addresses)
        started = time.monotonic()
        dialled: dict[int, socket.socket] = {}
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            try:
                while missing := [rank for rank in range(len(addresses)) if rank not in (self._rank, *self._links)]:
                    for peer in missing:
                        must_dial = peer < self._rank and peer not in dialled
                        if must_dial and (connection := self._dial(addresses[peer], peer, cipher)):
                            dialled[peer] = connection
                            selector.register(connection, selectors.EVENT_READ, bytearray())
                    for peer in missing:
                        is_open = peer in dialled and dialled[peer].fileno() >= 0
                        is_unreachable = peer < self._rank and not is_open
                        timeout = LINK_SECONDS if is_unreachable else _BUSY_SECONDS
                        if time.monotonic() - started > timeout:
                            raise LinkError(f"Rank {self._rank} at {self.address} has no link to {addresses[peer]}.")
                    self._receive_greetings(selector, missing, cipher)
                    while_waiting()
            finally:
                for key in list(selector.get_map().values()):
                    key.fileobj.close()  # type: ignore[union-attr]

    def exchange(self, data: Frame) -> list[Frame]:
        links = list(self._links.values())
        return self._transfer(data, sending=links, receiving=links)

    def gather(self, data: Frame) -> list[Frame]:
        if self._rank == 0:
            return self._transfer(data, sending=[], receiving=list(self._links.values()))
        self._transfer(data, sending=[self._links[0]], receiving=[])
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
        by_rank = {self._rank: data}
        spin_until = time.perf_counter() + _SPIN_SECONDS
        for link in sending:
            link.enqueue(data)
        try:
            while True:
                for link in sending:
                    link.send_some()
                for link in receiving:
                    if (message := link.try_receive()) is not None:
                        by_rank[link.peer] = message
                sending = [link for link in sending if link.unsent]
                receiving = [link for link in receiving if link.peer not in by_rank]
                if not sending and not receiving:
                    return [by_rank[rank] for rank in sorted(by_rank)]
                if time.perf_counter() > spin_until:
                    self.check()
                    readers = [each.socket for each in receiving]
                    writers = [each.socket for each in sending]
                    select.select(readers, writers, [], _POLL_SECONDS)
                elif hasattr(os, "sched_yield"):  # ranks may have to share a core
                    os.sched_yield()
        except (OSError, InvalidTag) as error:
            raise LinkError(f"The link to rank {link.peer} broke: {str(error) or 'a message was altered'}.") from None

    def _dial(self, address: Address, peer: int, cipher: AESGCM) -> socket.socket | None:
        with suppress(OSError):
            connection = socket.create_connection((address.host, address.port), timeout=1)
            connection.sendall(self._greeting(peer, cipher))
            return connection
        return None

    def _receive_greetings(self, selector: selectors.BaseSelector, missing: list[int], cipher: AESGCM) -> None:
        """Make a link of each connection whose greeting is valid. A stranger's is closed, and delays no other."""
        for key, _ in selector.select(_POLL_SECONDS):
            connection = key.fileobj
            greeting = key.data  # as much as has arrived
            assert isinstance(connection, socket.socket)
            if connection is self._listener:
                with suppress(OSError):
                    selector.register(connection.accept()[0], selectors.EVENT_READ, bytearray())
                continue
            with suppress(OSError, InvalidTag):
                piece = connection.recv(_GREETING_BYTES - len(greeting))
                greeting += piece
                if piece and len(greeting) < _GREETING_BYTES:
                    continue
                peer = int.from_bytes(greeting[:2], "little")
                cipher.decrypt(_NONCE.pack(peer, self._rank, 0), greeting[2:], None)
                if peer in missing and peer not in self._links:
                    if peer > self._rank:
                        connection.sendall(self._greeting(peer, cipher))
                    self._links[peer] = _Link(connection, cipher, self._rank, peer)
            selector.unregister(connection)
            if not any(link.socket is connection for link in self._links.values()):
                connection.close()

    def _greeting(self, peer: int, cipher: AESGCM) -> bytes:
        return self._rank.to_bytes(2, "little") + cipher.encrypt(_NONCE.pack(self._rank, peer, 0), b"", None)
