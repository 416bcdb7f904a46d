"""What client/connection.py does around the core."""

import itertools
import math

from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import ControlRequest
from shardctl.client.core.session import Session
from shardctl.shared.protocol.codec import decode_for_client
from shardctl.shared.protocol.messages import (
    TOPIC_BYTES,
    Ack,
    Drain,
    GetStatus,
    Refused,
    Started,
    Submit,
    Token,
    Trained,
)
from shardctl.shared.protocol.options import Options
from tests.simulator.broker_node import SUBSCRIBE
from tests.simulator.clock import Process
from tests.simulator.model import answer_format, expected_answer

_POLL_SECONDS = 0.501
_GREETING_POLL_SECONDS = 0.021


class WatchedGeneration(Generation):
    """Checks each token as it comes, and notes when that was."""

    def __init__(self, id, prompt, options, client, setup, is_guided, pictures):
        files = tuple(map(bytes, pictures))
        super().__init__(id, prompt, options, answer_format=answer_format(is_guided), pictures=files)
        self.client = client
        self.expected = expected_answer(prompt, options, setup.context, is_guided, pictures, setup.kind)
        self.asked_at = client.clock.now
        self.ended_at = None
        self.times = []
        self.brokers_met = []  # those that it has been sent to, from the one that gave it its last event
        self.on_change = self._check

    def note_submission(self, broker):
        if broker not in self.brokers_met:
            self.brokers_met.append(broker)
        assert len(self.brokers_met) <= 2, f"{self.id} was sent again after two brokers had died with it"

    def append(self, event):
        if isinstance(event, Started | Token):
            del self.brokers_met[:-1]
        super().append(event)

    def _check(self):
        assert self.ended_at is None, f"{self.id} changed after its end"
        now, seen = self.client.clock.now, len(self.times)
        if self.is_over:
            assert len(self.tokens) == seen, f"{self.id} gained or lost tokens as it ended"
            self.ended_at = now
            return
        event = self.tokens[-1]
        assert event.index == len(self.tokens) == seen + 1, f"{self.id} has {event} after {seen} tokens"
        wanted = self.expected.tokens[seen : seen + 1]
        assert [(event.token, event.logprob, event.top)] == wanted, f"{self.id} has {event} in place of {wanted}"
        self.times.append(now)


class ClientNode(Process):
    def __init__(self, cluster, name):
        super().__init__(cluster.clock, name)
        timeout = cluster.setup.reconnect_timeout
        self.session = Session("the simulator", timeout, timeout, self.clock.now)
        self._withheld = None  # acknowledgements, while it sends none
        self.line = self.stream = None
        self.replies = {}  # to the calls of training, which tests send themselves
        self._cluster = cluster
        self._ids = (f"{name}-{number}" for number in itertools.count())
        self._is_greeting = False
        self.every(_POLL_SECONDS, self._turn)

    def ask(self, prompt, timeout=math.inf, user=None, group=None, is_guided=False, pictures=(), **options):
        prompt = prompt if isinstance(prompt, str) else tuple(prompt)
        setup = self._cluster.setup
        generation = WatchedGeneration(next(self._ids), prompt, Options(**options), self, setup, is_guided, pictures)
        generation.user, generation.group = user, group
        self._cluster.generations.append(generation)
        return self._begin(generation, timeout)

    def status(self):
        return self._begin(ControlRequest(GetStatus(next(self._ids))))

    def drain(self, worker):
        return self._begin(ControlRequest(Drain(next(self._ids), worker)))

    def cancel(self, generation):
        self.session.cancel(generation)
        self._turn()

    def stop_acknowledging(self):
        """It still renews its lease."""
        self._withheld = self._withheld or []

    def acknowledge_again(self):
        withheld, self._withheld = self._withheld or [], None
        for line, ack in withheld:
            line.send(Ack(ack.received))

    def kill(self, silently=False):
        self.is_alive = False
        for wire in self._cluster.network.wires_of(self):
            wire.is_dead |= silently
            wire.close()

    def _begin(self, exchange, timeout=math.inf):
        self.session.submit(exchange, timeout, self.clock.now)
        if self.line is None:
            self._connect()
        self._turn()
        return exchange

    def _connect(self):
        self._topic = self._cluster.random.randbytes(TOPIC_BYTES)
        self.line = self._cluster.network.dial(self, self._read, self._hang_up)
        self._subscribe()
        self.session.start_connection(self._topic, self.clock.now)

    def _subscribe(self):
        self.stream = self._cluster.network.dial(self, self._read, self._subscribe)
        self.stream.send_frames(SUBSCRIBE, self._topic)

    def _hang_up(self):
        self.line.close()
        self.stream.close()
        self.line, self.session.is_established = None, False
        if self.session.pending:
            self._connect()
            self._turn()

    def _read(self, header, _):
        message = decode_for_client(header)
        if isinstance(message, Trained | Refused):
            self.replies[message.id] = message
        self.session.receive(message, self.clock.now)
        self._turn()

    def _turn(self):
        session, now = self.session, self.clock.now
        if self.line is None:
            return
        if session.needs_new_connection(now):
            self._hang_up()
            return
        session.tick(now, self.line.is_up)
        for message, payload in session.take_outbox():
            if isinstance(message, Submit) and message.id in session.pending:
                session.pending[message.id].note_submission(self.line.broker)
            if isinstance(message, Ack) and self._withheld is not None:
                self._withheld.append((self.line, message))
                message = Ack({})
            self.line.send(message, payload)
        could_be_heard = self._cluster.network.listener(self.line)
        if not session.is_established and not self._is_greeting and could_be_heard and not self.line.is_dead:
            self._is_greeting = True
            self.after(_GREETING_POLL_SECONDS, self._greet)

    def _greet(self):
        self._is_greeting = False
        self._turn()
