"""The thread that stands between a client's sockets and its session."""

import secrets
import threading
import time
from queue import SimpleQueue
from weakref import WeakValueDictionary

import zmq

from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import PendingRequest
from shardctl.client.core.session import Session
from shardctl.shared.errors import AuthenticationError, ProtocolError, ShardctlError
from shardctl.shared.net.address import Address
from shardctl.shared.net.broker_choice import BrokerChoice, KnownBrokers
from shardctl.shared.net.keys import Key
from shardctl.shared.net.remembered_pairs import PairFile
from shardctl.shared.net.transport import BrokerLink, Dialer, Socket, Wakeup, receive, send
from shardctl.shared.protocol.codec import VersionError, decode_for_client
from shardctl.shared.protocol.messages import TOPIC_BYTES, Leadership, Welcome

_POLL_MS = 100
_HELLO_POLL_MS = 10
_RESUBSCRIBE_SECONDS = 0.25

# What the open clients of this process know, by the address that they were given and their broker's public key.
_known_brokers: WeakValueDictionary[tuple[Address, bytes], KnownBrokers] = WeakValueDictionary()


class Connection:
    """A client's sockets, and the thread that moves messages between them and its `Session`.

    It is safe to use from any thread. It connects when first needed, and again by itself while anything is pending.
    """

    def __init__(self, address: Address, key: Key | None, connect_timeout: float, reconnect_timeout: float) -> None:
        self._dialer = Dialer(address, key)
        self._pair_file = PairFile(address, key)
        identity = address, key.broker_public if key else b""
        known = _known_brokers.setdefault(identity, KnownBrokers(address, recalled=self._pair_file.others))
        self._choice = BrokerChoice(known, has_key=key is not None)
        self._session = Session(str(address), connect_timeout, reconnect_timeout, time.monotonic())
        self._lock = threading.Lock()
        self._abandoned: SimpleQueue[Generation] = SimpleQueue()
        self._wakeup = Wakeup()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="shardctl-client", daemon=True)
        self._thread.start()

    @property
    def knows_a_pair(self) -> bool:
        """Whether another broker would be tried if this one were lost."""
        return len(self._choice.known.addresses) > 1

    def submit(self, request: PendingRequest, timeout: float) -> None:
        with self._lock:
            if self._is_closed:
                raise ShardctlError("This client is closed.")
            self._session.submit(request, timeout, time.monotonic())
        self._wakeup.set()

    def cancel(self, generation: Generation) -> None:
        with self._lock:
            self._session.cancel(generation)
        self._wakeup.set()

    def abandon(self, generation: Generation) -> None:
        """Cancel a generation soon. This takes no lock, so the garbage collector may call it anywhere."""
        self._abandoned.put(generation)
        self._wakeup.set()

    def begin_closing(self) -> None:
        """Have the thread end. Like `abandon`, this takes no lock."""
        self._is_closed = True
        self._wakeup.set()

    def close(self) -> None:
        """End the connection. The broker sees that, and frees what was running."""
        self.begin_closing()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closed:
                if self._session.pending:
                    self._connect()
                else:
                    self._wakeup.wait()
        finally:
            with self._lock:
                for request in list(self._session.pending.values()):
                    if self._is_closed and isinstance(request, Generation):
                        self._session.cancel(request)
                self._is_closed = True
                self._session.fail_all(ShardctlError("This client is closed."))
            self._dialer.close()
            self._wakeup.close()

    def _connect(self) -> None:
        topic = secrets.token_bytes(TOPIC_BYTES)
        choice = self._choice
        self._dialer.address = choice.address
        choice.begin(time.monotonic())
        link = BrokerLink(self._dialer, notices_refusal=True)
        stream = self._dialer.open(zmq.SUB)
        try:
            stream.subscribe(topic)
            stream.connect(self._dialer.address.stream.endpoint)
            with self._lock:
                self._session.start_connection(topic, time.monotonic(), str(choice.address), choice.search)
            self._serve(link, stream, topic)
        except (AuthenticationError, VersionError) as error:
            # The other broker of a pair may not have been given a rotated key yet, so the search goes on once.
            is_final = choice.address == choice.known.given or choice.misses > len(choice.known.addresses)
            choice.miss()
            if is_final:
                with self._lock:
                    self._session.fail_all(error)
        finally:
            link.close()
            stream.close()
            with self._lock:
                self._session.is_established = False

    def _serve(self, link: BrokerLink, stream: Socket, topic: bytes) -> None:
        """Send and receive until this connection is of no more use."""
        session = self._session
        poller = zmq.Poller()
        for source in (link.socket, link.monitor.socket, stream, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        subscribed = time.monotonic()
        while not self._is_closed:
            is_saying_hello = link.is_up and not session.is_established
            ready = dict(poller.poll(_HELLO_POLL_MS if is_saying_hello else _POLL_MS))
            if self._wakeup.fileno() in ready:
                self._wakeup.clear()
            now = time.monotonic()
            with self._lock:
                while not self._abandoned.empty():
                    session.cancel(self._abandoned.get())
                for socket in (stream, link.socket):
                    if socket in ready:
                        for frames in receive(socket):
                            self._read(frames[-1], now)
                if link.monitor.socket in ready and link.poll_disconnected():
                    return
                if session.is_broker_silent(now):
                    self._choice.miss()
                if session.needs_new_connection(now):
                    return
                session.tick(now, link.is_up)
                if self._choice.leaves(now, link.is_up, link.is_refused):
                    return
                outgoing = session.take_outbox()
            for message, payload in outgoing:
                send(link.socket, message, payload)
            # The broker may have ignored the subscription, so repeat it until `Welcome` comes.
            if not session.is_established and now - subscribed > _RESUBSCRIBE_SECONDS:
                subscribed = now
                stream.unsubscribe(topic)
                stream.subscribe(topic)

    def _read(self, header: bytes, now: float) -> None:
        try:
            message = decode_for_client(header)
        except VersionError:
            raise
        except ProtocolError:
            return  # from a newer broker; if it was an event, the gap has it replayed
        if isinstance(message, Leadership):
            self._choice.hear(message)
            self._pair_file.save(self._choice.known)
        if isinstance(message, Welcome) and not self._choice.may_stay:
            return
        self._session.receive(message, now)
