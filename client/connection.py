"""The thread that stands between a client's sockets and its session."""

import secrets
import threading
import time
from queue import SimpleQueue

import zmq

from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import PendingRequest
from shardctl.client.core.session import Session
from shardctl.shared.errors import AuthenticationError, ProtocolError, ShardctlError
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import BrokerLink, Dialer, Socket, Wakeup, receive, send
from shardctl.shared.protocol.codec import VersionError, decode_for_client
from shardctl.shared.protocol.messages import TOPIC_BYTES

_POLL_MS = 100
_GREETING_POLL_MS = 10
_RESUBSCRIBE_SECONDS = 0.25


class Connection:
    """Safe to use from any thread. It connects when first needed, and again by itself while anything is pending."""

    def __init__(self, address: Address, key: Key | None, connect_timeout: float, reconnect_timeout: float) -> None:
        self._dialer = Dialer(address, key)
        self._session = Session(str(address), connect_timeout, reconnect_timeout, time.monotonic())
        self._lock = threading.Lock()
        self._abandoned: SimpleQueue[Generation] = SimpleQueue()
        self._wakeup = Wakeup()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="shardctl-client", daemon=True)
        self._thread.start()

    def submit(self, exchange: PendingRequest, timeout: float) -> None:
        with self._lock:
            if self._is_closed:
                raise ShardctlError("This client is closed.")
            self._session.submit(exchange, timeout, time.monotonic())
        self._wakeup.set()

    def cancel(self, transcript: Generation) -> None:
        with self._lock:
            self._session.cancel(transcript)
        self._wakeup.set()

    def abandon(self, transcript: Generation) -> None:
        """Cancel it shortly. Like `begin_closing` this takes no lock, so the garbage collector may call it anywhere."""
        self._abandoned.put(transcript)
        self._wakeup.set()

    def begin_closing(self) -> None:
        self._is_closed = True
        self._wakeup.set()

    def close(self) -> None:
        """The broker sees the connection end, and frees what was running."""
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
                for exchange in list(self._session.pending.values()):
                    if self._is_closed and isinstance(exchange, Generation):
                        self._session.cancel(exchange)
                self._is_closed = True
                self._session.fail_all(ShardctlError("This client is closed."))
            self._dialer.close()
            self._wakeup.close()

    def _connect(self) -> None:
        topic = secrets.token_bytes(TOPIC_BYTES)
        line, stream = BrokerLink(self._dialer), self._dialer.open(zmq.SUB)
        try:
            stream.subscribe(topic)
            stream.connect(self._dialer.address.stream.endpoint)
            with self._lock:
                self._session.start_connection(topic, time.monotonic())
            self._converse(line, stream, topic)
        except (AuthenticationError, VersionError) as error:
            with self._lock:
                self._session.fail_all(error)
        finally:
            line.close()
            stream.close()
            with self._lock:
                self._session.is_established = False

    def _converse(self, line: BrokerLink, stream: Socket, topic: bytes) -> None:
        """Return when this connection is of no more use."""
        session, poller = self._session, zmq.Poller()
        for source in (line.socket, line.monitor.socket, stream, self._wakeup.fileno()):
            poller.register(source, zmq.POLLIN)
        subscribed = time.monotonic()
        while not self._is_closed:
            ready = dict(poller.poll(_POLL_MS if session.is_established or not line.is_up else _GREETING_POLL_MS))
            if self._wakeup.fileno() in ready:
                self._wakeup.clear()
            now = time.monotonic()
            with self._lock:
                while not self._abandoned.empty():
                    session.cancel(self._abandoned.get())
                for socket in (stream, line.socket):
                    for frames in receive(socket) if socket in ready else ():
                        self._read(frames[-1], now)
                if (line.monitor.socket in ready and line.poll_disconnected()) or session.needs_new_connection(now):
                    return
                session.tick(now, line.is_up)
                outgoing, session.outbox = session.outbox, []
            for message, payload in outgoing:
                send(line.socket, message, payload)
            if not session.is_established and now - subscribed > _RESUBSCRIBE_SECONDS:  # the broker may pass one over
                subscribed = now
                stream.unsubscribe(topic)
                stream.subscribe(topic)

    def _read(self, header: bytes, now: float) -> None:
        try:
            self._session.receive(decode_for_client(header), now)
        except VersionError:
            raise
        except ProtocolError:
            pass  # from a newer broker; if it was an event, the gap has it replayed
