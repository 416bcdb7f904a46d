"""The clients that are connected, and each request's way from their Submit into a deployment."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from shardctl.broker.core.interfaces import Guide, Prepared
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.request import Request, Stream
from shardctl.broker.core.settings import Settings
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import Failure, OverloadedError, ShardctlError
from shardctl.shared.protocol.codec import Frame, check_body_size
from shardctl.shared.protocol.messages import Ack, Acked, Refused, RequestEvent, Submit, Welcome
from shardctl.shared.protocol.options import Options

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    """A request from its arrival until its client has the last event. `request` is set once its prompt is read."""

    stream: Stream
    options: Options
    deployment: Deployment
    request: Request | None = None


@dataclass(eq=False)
class Client:
    peer: Peer
    topic: bytes
    heard: float
    tickets: dict[str, Ticket] = field(default_factory=dict)
    # Prompts are read one at a time for each client, which keeps their order and leaves room for other clients.
    unread: dict[Ticket, Frame] = field(default_factory=dict)
    is_reading: bool = False


class Clients:
    def __init__(self, settings: Settings, outbox: Outbox, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._outbox = outbox
        self._clock = clock
        self._by_peer: dict[Peer, Client] = {}
        self._numbers = itertools.count()
        self._tickets = 0

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._by_peer.values()))

    def heard_from(self, peer: Peer) -> Client | None:
        client = self._by_peer.get(peer)
        if client:
            client.heard = self._clock()
        return client

    def hello(self, peer: Peer, topic: bytes) -> None:
        if peer not in self._by_peer and len(self._by_peer) >= self._settings.max_clients:
            raise OverloadedError(f"The broker has {len(self._by_peer):,} clients, which is its limit. Try later.")
        client = self._by_peer.setdefault(peer, Client(peer, topic, self._clock()))
        client.heard = self._clock()
        self._outbox.publish(client.topic, Welcome())

    def submit(self, client: Client, submit: Submit, body: Frame, deployment: Deployment) -> None:
        if submit.id in client.tickets:
            return
        submit.options.check()
        self._check_limits(client, len(body))
        stream = Stream(submit.id, partial(self._outbox.publish, client.topic), self._settings.max_backlog)
        ticket = client.tickets[submit.id] = Ticket(stream, submit.options, deployment)
        self._tickets += 1
        client.unread[ticket] = body
        self.read_next(client)

    def acknowledge(self, client: Client, ack: Ack) -> None:
        for id, received in ack.received.items():
            if ticket := client.tickets.get(id):
                ticket.stream.acknowledge(received)
                if ticket.stream.is_closed and not ticket.stream.backlog:
                    self.cancel(client, id)
        replayed: list[RequestEvent] = []
        for id in dict.fromkeys(ack.replay):
            if id in client.tickets and len(replayed) < self._settings.max_backlog:
                replayed += client.tickets[id].stream.backlog
        self._outbox.send(client.peer, Acked(tuple(replayed)))

    def cancel(self, client: Client, id: str) -> None:
        ticket = client.tickets.pop(id, None)
        if ticket is None:
            return
        self._tickets -= 1
        client.unread.pop(ticket, None)
        if ticket.request and not ticket.stream.is_closed:
            log.info("request %r cancelled", id)
            ticket.deployment.remove(ticket.request)

    def disconnected(self, peer: Peer) -> None:
        if client := self._by_peer.pop(peer, None):
            for id in list(client.tickets):
                self.cancel(client, id)

    def expire(self) -> None:
        for client in self:
            if self._clock() - client.heard > self._settings.lease:
                self.disconnected(client.peer)

    def read_next(self, client: Client) -> None:
        """Have the client's oldest prompt tokenized, among those whose models are open."""
        while client.unread and not client.is_reading:
            ticket = next((t for t in client.unread if t.deployment.reader or t.deployment.open_failure), None)
            if ticket is None:
                return
            reader, failure = ticket.deployment.reader, ticket.deployment.open_failure
            if failure:
                self._refuse(client, ticket, failure.error())
            elif reader:
                client.is_reading = True
                work = partial(reader.prepare, client.unread[ticket], ticket.options)
                outcome = partial(self._was_read, client, ticket)
                self._outbox.jobs.append(Job(work, outcome, outcome))

    def _was_read(self, client: Client, ticket: Ticket, outcome: Prepared | ShardctlError) -> None:
        client.is_reading = False
        deployment = ticket.deployment
        if client.unread.pop(ticket, None) is None:
            pass  # cancelled meanwhile
        elif isinstance(outcome, ShardctlError):
            self._refuse(client, ticket, outcome)
        else:
            ticket.request = Request(next(self._numbers), client, ticket.stream, ticket.options, outcome, self._clock())
            if outcome.guide:
                ticket.request.find_mask = partial(self._find_mask, ticket.request, deployment, outcome.guide)
            ticket.request.start(deployment.order.name)
            if not ticket.stream.is_closed:
                deployment.add(ticket.request)
        self.read_next(client)

    def _find_mask(self, request: Request, deployment: Deployment, guide: Guide, token: int) -> None:
        def found(mask: bytes) -> None:
            request.mask = mask

        self._outbox.jobs.append(Job(partial(guide.advance, [token]), found, partial(deployment.fail, request)))

    def _refuse(self, client: Client, ticket: Ticket, error: ShardctlError) -> None:
        log.info("request %r refused: %s", ticket.stream.id, error)
        self.cancel(client, ticket.stream.id)
        self._outbox.send(client.peer, Refused(Failure.of(error), ticket.stream.id))

    def _check_limits(self, client: Client, body_bytes: int) -> None:
        settings = self._settings
        check_body_size(body_bytes)
        if len(client.tickets) >= settings.max_requests_per_client:
            full = f"This client has {len(client.tickets):,} requests open"
        elif self._tickets >= settings.max_requests:
            full = f"The broker has {self._tickets:,} requests open"
        elif sum(map(len, client.unread.values())) + body_bytes > settings.max_unread_bytes:
            full = f"This client has {format_bytes(settings.max_unread_bytes)} of prompts waiting to be read"
        else:
            return
        raise OverloadedError(f"{full}, which is the limit. Try again when some have finished.")
