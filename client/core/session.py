"""Makes one lossless stream out of PUB, which drops messages, and of connections, which break."""

import math
from collections import deque

from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlRequest, PendingRequest, TrainingRequest
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import BrokerError, RequestTimeoutError, ShardctlError
from shardctl.shared.net.heartbeat import SILENCE_SECONDS, HeartbeatTimer
from shardctl.shared.protocol import messages as m

_HELLO_INTERVAL_SECONDS = 0.02
_ACK_EVERY_EVENTS = 128
# Heartbeats wait behind a prompt this large, which on a slow link looks like silence.
_LARGE_PROMPT_BYTES = 100_000
_UPLOAD_SECONDS = 10.0
_UPLOAD_ATTEMPTS = 3
_MAX_REQUESTS_PER_ACK = 200  # keeps its header under the broker's limit
_MAX_BROKER_DEATHS = 2
# A takeover is nobody's fault. This only keeps one request from killing two brokers in turn for ever.
_MAX_TAKEOVERS = 8
# How long after a restart the prompts that may have caused it wait for resumed streams to get a token.
_RESUME_FIRST_SECONDS = 5.0


class Session:
    """A client's side of the protocol: it orders events, has lost ones replayed, and resumes requests.

    Call `start_connection` for each new connection, `receive` for each message and `tick` often, and send what
    `take_outbox` returns.
    """

    def __init__(self, broker: str, connect_timeout: float, reconnect_timeout: float, now: float) -> None:
        self.outbox: list[tuple[m.Message, bytes | None]] = []
        self.pending: dict[str, PendingRequest] = {}
        self.is_established = False  # `Welcome` has come on this connection, so its token stream works
        self._broker = broker  # its address, for error messages
        self._broker_timeout = connect_timeout  # becomes `reconnect_timeout` with the first `Welcome`
        self._reconnect_timeout = reconnect_timeout
        self._was_ever_established = False
        self._waiting_since = now  # when `_broker_timeout` began to run
        self._last_tick = now
        self._next_deadline = math.inf  # no pending request expires before this
        self._topic = b""
        self._heartbeat = HeartbeatTimer(now)
        self._is_connected = False
        self._is_forgotten = False  # the broker takes nothing more on this connection
        self._active: set[str] = set()  # requests that have had an event since the last heartbeat
        self._replaying: set[str] = set()  # requests with a replay on its way
        self._boot_id = ""  # of the broker that last said `Welcome`
        self._welcomed_at = now
        self._address = broker  # of this connection
        self._search: m.Search | None = None
        self._served_at = ""  # the address of the broker that last said `Welcome`, unless that has stood by since
        self._standing_by: m.Leadership | None = None  # what the last broker to answer said, if it stands by
        self._takeovers: dict[str, int] = {}  # by request: how many it has been through since its last event
        self._suspects: deque[Generation] = deque()  # not yet sent again: a broker died before it had started them

    def start_connection(self, topic: bytes, now: float, address: str = "", search: m.Search | None = None) -> None:
        """`address` is that of whichever broker of a pair this connection goes to."""
        self._topic = topic
        self._address = address or self._broker
        self._search = search
        self._heartbeat = HeartbeatTimer(now)
        self.is_established = False
        self._is_forgotten = False
        self.outbox.clear()
        self._suspects.clear()
        self._replaying.clear()
        if now - self._last_tick > SILENCE_SECONDS:  # this process was suspended, which is not the broker's absence
            self._waiting_since = now
            self._last_tick = now

    def needs_new_connection(self, now: float) -> bool:
        return self._is_forgotten or self.is_broker_silent(now)

    def is_broker_silent(self, now: float) -> bool:
        return self._heartbeat.is_lost(now)

    def submit(self, request: PendingRequest, timeout: float, now: float) -> None:
        request.timeout = timeout
        request.deadline = now + timeout
        self._next_deadline = min(self._next_deadline, request.deadline)
        if not self.pending and not self.is_established:
            self._waiting_since = now
        self.pending[request.id] = request
        if self.is_established:
            self._send(request, now)

    def cancel(self, generation: Generation) -> None:
        if generation.id in self.pending:
            self._withdraw(generation)
            generation.append(m.Finished(generation.id, generation.received, "cancelled"))

    def take_outbox(self) -> list[tuple[m.Message, bytes | None]]:
        """Return the messages to send now, each with its payload."""
        outgoing, self.outbox = self.outbox, []
        for message, _ in outgoing:
            if isinstance(message, m.Submit) and isinstance(generation := self.pending.get(message.id), Generation):
                generation.sent_to = self._boot_id
        return outgoing

    def fail_all(self, error: ShardctlError) -> None:
        pending, self.pending = self.pending, {}
        for request in pending.values():
            request.fail(error)

    def tick(self, now: float, is_connected: bool) -> None:
        self._last_tick = now
        self._is_connected = is_connected
        if now >= self._next_deadline:
            self._expire(now)
        if self.is_established:
            self._send_next_suspect(now)
            if self._heartbeat.beat(now):
                self._send_heartbeat()
            return
        if is_connected and self._heartbeat.beat(now, _HELLO_INTERVAL_SECONDS):  # until the stream is known to work
            self.outbox.append((m.Hello(self._topic, self._search), None))
        if self.pending and now - self._waiting_since > self._broker_timeout:
            self.fail_all(self._unreachable_error())

    def receive(self, message: m.ToClient, now: float) -> None:
        if isinstance(message, m.Leadership):  # it serves no request, so the time limits run on
            self._on_leadership(message)
            return
        self._heartbeat.heard(now)
        self._waiting_since = now
        match message:
            case m.Token() | m.Started() | m.Finished() | m.Failed():
                self._on_event(message)
            case m.Acked():
                self._replaying.clear()
                for event in message.replayed:
                    self._on_event(event)
            case m.Welcome() if not self.is_established:
                self.is_established = True
                self._was_ever_established = True
                self._broker_timeout = self._reconnect_timeout
                self._boot_id = message.boot_id
                self._welcomed_at = now
                if self._served_at != self._address:
                    self._excuse_requests()
                self._served_at = self._address
                for request in list(self.pending.values()):
                    self._resume(request, now)
            case m.StatusReply() if isinstance(call := self.pending.get(message.id), ControlRequest):
                del self.pending[call.id]
                call.answer(message)
            case m.Trained() if isinstance(training := self.pending.get(message.id), TrainingRequest):
                del self.pending[training.id]
                training.answer(message.result)
            case m.Refused(failure, None):
                self.fail_all(failure.error())
                self._is_forgotten = True
            case m.Refused(failure, str(id)) if id in self.pending:
                self.pending.pop(id).fail(failure.error())
            case m.Forgotten():
                self._is_forgotten = True

    def _on_leadership(self, leadership: m.Leadership) -> None:
        self._standing_by = None if leadership.is_active else leadership
        if self._standing_by and self._served_at == self._address:
            self._served_at = ""

    def _excuse_requests(self) -> None:
        """There has been a takeover, which does not count as the death of the broker that had them."""
        self._takeovers = {id: count for id, count in self._takeovers.items() if id in self.pending}
        for request in self.pending.values():
            if isinstance(request, Generation) and request.sent_to not in ("", self._boot_id):
                self._takeovers[request.id] = self._takeovers.get(request.id, 0) + 1
                if self._takeovers[request.id] <= _MAX_TAKEOVERS:
                    request.sent_to = ""

    def _resume(self, request: PendingRequest, now: float) -> None:
        """Send a request on a new connection, unless it may be what kills the broker."""
        if not isinstance(request, Generation):
            self._send(request, now)
            return
        request.record_broker(self._boot_id)
        if request.broker_deaths >= _MAX_BROKER_DEATHS:
            error = BrokerError(
                f"The broker at {self._broker} died twice in a row while this request made no progress. The request "
                "may be the cause, so it was not sent again. The broker's log may say more."
            )
            self.pending.pop(request.id).fail(error)
        elif request.broker_deaths and not request.started:
            self._suspects.append(request)
        else:
            self._send(request, now)

    def _send_next_suspect(self, now: float) -> None:
        """Suspects go one at a time and after the resumed streams, so that a second death is blamed on no other."""
        while self._suspects and self._suspects[0].id not in self.pending:
            self._suspects.popleft()
        if not self._suspects:
            return
        waits_for_streams = now - self._welcomed_at < _RESUME_FIRST_SECONDS
        unsent = set(self._suspects)
        for other in self.pending.values():
            if not isinstance(other, Generation) or other in unsent:
                continue
            if other.broker_deaths and (waits_for_streams or not other.started):
                return
        self._send(self._suspects.popleft(), now)

    def _send(self, request: PendingRequest, now: float) -> None:
        message, payload = request.submission()
        if payload and len(payload) >= _LARGE_PROMPT_BYTES:
            request.uploads += 1
            if request.uploads > _UPLOAD_ATTEMPTS:
                slow = f"The link to {self._broker} is too slow for a prompt of {format_bytes(len(payload))}."
                self.pending.pop(request.id).fail(BrokerError(slow))
                return
            self._heartbeat.heard(now + _UPLOAD_SECONDS)
        self.outbox.append((message, payload))

    def _on_event(self, event: m.RequestEvent) -> None:
        generation = self.pending.get(event.id)
        if not isinstance(generation, Generation) or event.index < generation.received:
            return
        if event.index > generation.received:
            if event.id not in self._replaying:
                self._replaying.add(event.id)
                self.outbox.append((m.Ack({event.id: generation.received}, replay=(event.id,)), None))
            return
        generation.uploads = 0
        self._takeovers.pop(event.id, None)
        generation.append(event)
        self._active.add(event.id)
        if generation.is_over:
            del self.pending[event.id]
        if generation.is_over or generation.received % _ACK_EVERY_EVENTS == 0:
            self._acknowledge(generation)

    def _acknowledge(self, generation: Generation) -> None:
        """Requests that end together, as the texts of a step do, share one `Ack`."""
        match self.outbox[-1:]:
            case [(m.Ack(received), _)] if len(received) < _MAX_REQUESTS_PER_ACK:
                received[generation.id] = generation.received
            case _:
                self.outbox.append((m.Ack({generation.id: generation.received}), None))

    def _withdraw(self, request: PendingRequest) -> None:
        del self.pending[request.id]
        if self.is_established:
            self.outbox.append((m.Cancel(request.id), None))

    def _expire(self, now: float) -> None:
        for request in [request for request in self.pending.values() if now >= request.deadline]:
            self._withdraw(request)
            late = RequestTimeoutError(f"The answer was not complete within the timeout of {request.timeout:g} s.")
            request.fail(late if self._was_ever_established else self._unreachable_error())
        self._next_deadline = min((request.deadline for request in self.pending.values()), default=math.inf)

    def _send_heartbeat(self) -> None:
        """Acknowledge every generation, and have the silent ones replayed: a lost last event leaves no gap."""
        received = [(id, request.received) for id, request in self.pending.items() if isinstance(request, Generation)]
        # Even with no generation, one `Ack` goes out to renew the lease.
        for start in range(0, max(len(received), 1), _MAX_REQUESTS_PER_ACK):
            batch = dict(received[start : start + _MAX_REQUESTS_PER_ACK])
            silent = tuple(id for id in batch if id not in self._active)
            self.outbox.append((m.Ack(batch, replay=silent), None))
        self._active.clear()

    def _unreachable_error(self) -> BrokerError:
        if self._was_ever_established:
            return BrokerError(
                f"The broker at {self._broker} was lost, and was not back within {self._broker_timeout:g} s."
            )
        if self._standing_by:
            return BrokerError(
                f"The broker at {self._broker} stands by for the one at {self._standing_by.partner}, which cannot be "
                "reached from here."
            )
        if self._is_connected:
            return BrokerError(
                f"The broker at {self._broker} answers, but its token stream on the next port does not. Open or "
                "forward both ports."
            )
        return BrokerError(
            f"No broker answers at {self._broker}. Start one with `shardctl up`, or name another with --broker."
        )
