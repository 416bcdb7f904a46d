"""The core's front door: every message, disconnection and tick comes in here."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial
from typing import get_args

from shardctl.broker.core import status
from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.serving.clients import Client, Clients
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.settings import Settings
from shardctl.broker.core.workers import watchdog
from shardctl.broker.core.workers.assignments import assign
from shardctl.broker.core.workers.registry import WorkerRegistry
from shardctl.shared.errors import (
    AuthenticationError,
    Failure,
    InvalidRequestError,
    ProtocolError,
    ShardctlError,
)
from shardctl.shared.net.keys import Role
from shardctl.shared.protocol import messages as m
from shardctl.shared.protocol.codec import Frame, VersionError, decode_for_broker
from shardctl.shared.protocol.status import PlanReport, Status, Totals

log = logging.getLogger(__name__)

_NEEDS_CLUSTER_KEY = (*get_args(m.FromWorker), *get_args(m.AdminCommand))
_HAS_PAYLOAD = (m.StepDone, m.Submit)
# A review takes time for each worker. With more than this many, what is not a loss waits for the next tick.
_PROMPTLY_REVIEWED_WORKERS = 64


class Broker:
    """Set `now`, tell it what happened, and then do what `settle` returns. Keys for ranks are made from `secret`."""

    def __init__(self, boot_id: str, secret: bytes, library: ModelResolver, settings: Settings, now: float) -> None:
        self.now = now
        self.totals = Totals()
        self._secret = secret
        self._outbox = Outbox()
        counter = itertools.count()

        def new_id() -> str:
            return f"{boot_id}.{next(counter)}"

        self.registry = WorkerRegistry(self._outbox, new_id)
        self.clients = Clients(settings, self._outbox, lambda: self.now)
        self._cluster = Cluster(self.registry, settings, self._outbox, self.totals, new_id, self._evict)
        self.models = Catalogue(self._cluster, library, lambda: self.now)
        self._speed = status.Speedometer()

    def receive(self, peer: Peer, role: Role | None, header: bytes, payloads: Sequence[Frame]) -> None:
        """`role` is what the peer's key allows, or None if that key has been replaced since it connected."""
        try:
            message = decode_for_broker(header)
            if len(payloads) != isinstance(message, _HAS_PAYLOAD):
                raise ProtocolError(f"{type(message).__name__} came with {len(payloads)} frames.")
        except ProtocolError as error:
            self.totals.dropped_messages += 1
            log.debug("dropped a message: %s", error)
            if isinstance(error, VersionError):
                self._outbox.send(peer, m.Refused(Failure.of(error)))
            return
        try:
            _authorize(role, message)
            self._handle(peer, message, payloads[0] if payloads else b"")
        except ShardctlError as error:
            self._refuse(
                peer, message.id if role and isinstance(message, m.Submit | m.Fetch | m.AdminCommand) else None, error
            )

    def disconnected(self, peer: Peer) -> None:
        self.registry.disconnected(peer, self.now)
        self.clients.disconnected(peer)
        self._cluster.needs_review = True

    def tick(self) -> None:
        self.registry.expire(self.now)
        self.clients.expire()
        watchdog.blame_the_overdue(self._cluster, self.now)
        self._speed.read(self.now, self.totals.generated_tokens)
        self._cluster.needs_review = True

    def settle(self) -> Outbox:
        """Act on all that has happened since the last call."""
        cluster = self._cluster
        if cluster.needs_review:
            self._review()
        for pipeline in list(cluster.active):
            pipeline.dispatch(self.now)
            if pipeline.is_idle:
                del cluster.active[pipeline]
        return self._outbox.take()

    def status(self) -> Status:
        return Status(
            workers=tuple(status.describe_worker(w) for w in sorted(self.registry, key=lambda worker: worker.name)),
            models=tuple(map(status.describe_model, self.models)),
            requests=status.count_requests(self.models, sum(len(client.unread) for client in self.clients)),
            totals=self.totals,
            tokens_per_second=self._speed.rate,
        )

    def _handle(self, peer: Peer, message: m.FromClient | m.FromWorker, payload: Frame) -> None:
        is_small = len(self.registry) <= _PROMPTLY_REVIEWED_WORKERS
        match message:
            case m.StepDone() | m.StepFailed():
                self._on_step(peer, message, payload)
            case m.Heartbeat():
                self._cluster.needs_review |= self.registry.heartbeat(peer, message, self.now) and is_small
            case m.Attach():
                self.registry.attach(peer, message.link)
                self._cluster.needs_review |= is_small
            case m.Ping():
                self._outbox.send(peer, m.Pong())
            case m.Fetch(id, source, file, start, end):
                work = partial(self.models.supplier(source).read, file, start, end)
                answer = partial(self._outbox.send, peer, m.Fetched(id))
                self._outbox.jobs.append(Job(work, answer, partial(self._refuse, peer, id), is_transfer=True))
            case m.Hello():
                self.clients.hello(peer, message.topic)
            case _ if client := self.clients.heard_from(peer):
                self._on_client(client, message, payload)
            case _:
                self._outbox.send(peer, m.Forgotten())

    def _on_step(self, peer: Peer, result: m.StepDone | m.StepFailed, hidden: Frame) -> None:
        pipeline = self._cluster.pipelines.get(result.epoch)
        if not pipeline or not (place := pipeline.place_of(peer)):
            return
        stage, rank = place
        try:
            if isinstance(result, m.StepDone):
                for request in pipeline.advance(stage, rank, result, hidden, self.now):
                    self.models.by_name[pipeline.name].remove(request)
                return
            if not result.is_link or len(stage.ranks) == 1:
                raise ProtocolError(f"failed at a step ({result.reason:.300})")
            stage.broken_link = f"Worker {rank.worker.name!r} lost another rank ({result.reason:.300})."
        except ProtocolError as error:
            self.totals.dropped_messages += isinstance(result, m.StepDone)
            watchdog.blame(self._cluster, pipeline, rank.worker, str(error), self.now)
        self._cluster.needs_review = True

    def _on_client(self, client: Client, message: m.FromClient, body: Frame) -> None:
        match message:
            case m.Ack():
                self.clients.acknowledge(client, message)
            case m.Submit():
                self.clients.submit(client, message, body, self.models.find(message.options.model))
                self.totals.requests += 1
            case m.Cancel():
                self.clients.cancel(client, message.id)
            case m.GetPlan(id, order):
                self.models.plan(order, partial(self._answer, client.peer, id), partial(self._refuse, client.peer, id))
            case m.Drain(worker=name):
                self._drain(name)
            case m.Load(order=order):
                self.models.load(order)
            case m.Unload(model=name):
                self.models.unload(name)
        if isinstance(message, m.GetStatus | m.Drain | m.Load | m.Unload):
            self._answer(client.peer, message.id)

    def _answer(self, peer: Peer, id: str, plan: PlanReport | None = None) -> None:
        self._outbox.send(peer, m.StatusReply(id, self.status(), plan))

    def _refuse(self, peer: Peer, id: str | None, error: ShardctlError) -> None:
        self._outbox.send(peer, m.Refused(Failure.of(error), id))

    def _drain(self, name: str) -> None:
        worker = self.registry.named(name)
        if worker is None:
            present = ", ".join(worker.name for worker in self.registry) or "none"
            raise InvalidRequestError(f"There is no worker {name!r:.200}. Workers: {present:.1000}.")
        worker.is_draining = self._cluster.needs_review = True
        self.registry.changed()

    def _evict(self, pipeline: Pipeline) -> None:
        self.models.by_name[pipeline.name].evict(pipeline, self.now)

    def _review(self) -> None:
        self._cluster.needs_review = False
        for deployment in self.models:
            deployment.check(self.now)
        for deployment in self.models:
            deployment.plan(self.now, any(other.is_recovering for other in self.models))
        for client in self.clients:
            self.clients.read_next(client)
        assign(self._cluster, {d.model for d in self.models if d.is_unsettled(self.now)}, self._secret)


def _authorize(role: Role | None, message: m.Message) -> None:
    if role is None:
        raise AuthenticationError("This key has been replaced. `shardctl keys` on the broker's machine shows the new.")
    if role != "cluster" and isinstance(message, _NEEDS_CLUSTER_KEY):
        raise AuthenticationError("This is a client key, which only generates. Use the cluster key.")
