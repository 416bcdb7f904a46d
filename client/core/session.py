"""Makes one lossless stream out of PUB, which drops messages, and of connections, which break."""

import math

from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlRequest, PendingRequest
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import BrokerError, RequestTimeoutError, ShardctlError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS, HeartbeatTimer
from shardctl.shared.protocol import messages as m

_HELLO_SECONDS = 0.02
_ACK_EVERY_EVENTS = 128
# Heartbeats wait behind a prompt this large, which on a slow link looks like silence.
_LARGE_PROMPT_BYTES = 100_000
_UPLOAD_SECONDS = 10.0
_UPLOAD_ATTEMPTS = 3
_REQUESTS_IN_AN_ACK = 200  # keeps its header under the broker's limit


class Session:
    """Call `begin` for each new connection, and send what gathers in `outbox`."""

    def __init__(self, broker: str, connect_timeout: float, reconnect_timeout: float, now: float) -> None:
        self.outbox: list[tuple[m.Message, bytes | None]] = []
        self.pending: dict[str, PendingRequest] = {}
        self.is_established = False
        self._broker = broker
        self._patience = connect_timeout
        self._reconnect_timeout = reconnect_timeout
        self._was_ever_established = False
        self._waiting_since = self._ticked = now
        self._next_deadline = math.inf
        self._topic = b""
        self._pulse = HeartbeatTimer(now)
        self._is_forgotten = self._is_connected = False
        # Requests that have had an event since the last heartbeat, and those with a replay on its way.
        self._lively: set[str] = set()
        self._replaying: set[str] = set()

    def start_connection(self, topic: bytes, now: float) -> None:
        self._topic, self._pulse, self.is_established, self._is_forgotten = topic, HeartbeatTimer(now), False, False
        self.outbox.clear()
        self._replaying.clear()
        if now - self._ticked > SILENCE_SECONDS:  # this process was suspended, which is not the broker's absence
            self._waiting_since = self._ticked = now

    def needs_new_connection(self, now: float) -> bool:
        return self._is_forgotten or self._pulse.is_lost(now)

    def submit(self, exchange: PendingRequest, timeout: float, now: float) -> None:
        exchange.timeout, exchange.deadline = timeout, now + timeout
        self._next_deadline = min(self._next_deadline, exchange.deadline)
        if not self.pending and not self.is_established:
            self._waiting_since = now
        self.pending[exchange.id] = exchange
        if self.is_established:
            self._send(exchange, now)

    def cancel(self, generation: Generation) -> None:
        if generation.id in self.pending:
            self._withdraw(generation)
            generation.append(m.Finished(generation.id, generation.received, "cancelled"))

    def fail_all(self, error: ShardctlError) -> None:
        pending, self.pending = self.pending, {}
        for exchange in pending.values():
            exchange.fail(error)

    def tick(self, now: float, is_connected: bool) -> None:
        self._ticked, self._is_connected = now, is_connected
        if now >= self._next_deadline:
            self._expire(now)
        if self.is_established:
            if self._pulse.beat(now):
                self._send_heartbeat()
            return
        if is_connected and self._pulse.beat(now, _HELLO_SECONDS):  # until the stream is known to work
            self.outbox.append((m.Hello(self._topic), None))
        if self.pending and now - self._waiting_since > self._patience:
            self.fail_all(self._unreachable())

    def receive(self, message: m.ToClient, now: float) -> None:
        self._pulse.heard(now)
        self._waiting_since = now
        match message:
            case m.Token() | m.Started() | m.Finished() | m.Failed():
                self._on_event(message)
            case m.Acked():
                self._replaying.clear()
                for event in message.replayed:
                    self._on_event(event)
            case m.Welcome() if not self.is_established:
                self.is_established = self._was_ever_established = True
                self._patience = self._reconnect_timeout
                for exchange in list(self.pending.values()):
                    self._send(exchange, now)
            case m.StatusReply() if isinstance(call := self.pending.get(message.id), ControlRequest):
                del self.pending[call.id]
                call.answer(message)
            case m.Refused(failure, None):
                self.fail_all(failure.error())
                self._is_forgotten = True
            case m.Refused(failure, str(id)) if id in self.pending:
                self.pending.pop(id).fail(failure.error())
            case m.Forgotten():
                self._is_forgotten = True

    def _send(self, exchange: PendingRequest, now: float) -> None:
        message, payload = exchange.submission()
        if payload and len(payload) >= _LARGE_PROMPT_BYTES:
            exchange.uploads += 1
            if exchange.uploads > _UPLOAD_ATTEMPTS:
                slow = f"The link to {self._broker} is too slow for a prompt of {format_bytes(len(payload))}."
                self.pending.pop(exchange.id).fail(BrokerError(slow))
                return
            self._pulse.heard(now + _UPLOAD_SECONDS)
        self.outbox.append((message, payload))

    def _on_event(self, event: m.RequestEvent) -> None:
        generation = self.pending.get(event.id)
        if not isinstance(generation, Generation) or event.index < generation.received:
            return
        if event.index > generation.received:
            if event.id not in self._replaying:
                self._replaying.add(event.id)
                self.outbox.append((m.Ack({event.id: generation.received}, (event.id,)), None))
            return
        generation.uploads = 0
        generation.append(event)
        self._lively.add(event.id)
        if generation.is_over:
            del self.pending[event.id]
        if generation.is_over or generation.received % _ACK_EVERY_EVENTS == 0:
            self.outbox.append((m.Ack({event.id: generation.received}), None))

    def _withdraw(self, exchange: PendingRequest) -> None:
        del self.pending[exchange.id]
        if self.is_established:
            self.outbox.append((m.Cancel(exchange.id), None))

    def _expire(self, now: float) -> None:
        for exchange in [exchange for exchange in self.pending.values() if now >= exchange.deadline]:
            self._withdraw(exchange)
            late = RequestTimeoutError(f"The answer was not complete within the timeout of {exchange.timeout:g} s.")
            exchange.fail(late if self._was_ever_established else self._unreachable())
        self._next_deadline = min((exchange.deadline for exchange in self.pending.values()), default=math.inf)

    def _send_heartbeat(self) -> None:
        """A lost event with none after it leaves no gap to notice, so a silent request is replayed too."""
        received = [(id, asked.received) for id, asked in self.pending.items() if isinstance(asked, Generation)]
        for start in range(0, max(len(received), 1), _REQUESTS_IN_AN_ACK):
            part = dict(received[start : start + _REQUESTS_IN_AN_ACK])
            self.outbox.append((m.Ack(part, tuple(id for id in part if id not in self._lively)), None))
        self._lively.clear()

    def _unreachable(self) -> BrokerError:
        if self._was_ever_established:
            return BrokerError(f"The broker at {self._broker} was lost, and was not back within {self._patience:g} s.")
        if self._is_connected:
            return BrokerError(
                f"The broker at {self._broker} answers, but its token stream on the next port does not. Open or "
                "forward both ports."
            )
        return BrokerError(
            f"No broker answers at {self._broker}. Start one with `shardctl up`, or name another with --broker."
        )
