"""The core's front door: every message, disconnection and tick comes in here."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial

from shardctl.broker.core import status
from shardctl.broker.core.clients import Client, Clients
from shardctl.broker.core.deployment import Cluster, Deployment
from shardctl.broker.core.library import Library, Reader, Supplier
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.roster import Roster
from shardctl.broker.core.settings import Settings
from shardctl.shared import messages as m
from shardctl.shared.aliases import full_name
from shardctl.shared.codec import Frame, VersionError, decode_for_broker
from shardctl.shared.errors import (
    AuthenticationError,
    Failure,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    ProtocolError,
    ShardctlError,
)
from shardctl.shared.keys import Role
from shardctl.shared.model import Model, Source
from shardctl.shared.options import ModelOrder
from shardctl.shared.status import Status, Totals

log = logging.getLogger(__name__)

_NEEDS_CLUSTER_KEY = (m.Heartbeat, m.Attach, m.StepDone, m.StepFailed, m.Fetch, m.Drain)
_HAS_PAYLOAD = (m.StepDone, m.Submit)


class Broker:
    """Set `now`, tell it what happened, and then do what `settle` returns."""

    def __init__(self, boot_id: str, library: Library, settings: Settings, now: float) -> None:
        self.now = now
        self.totals = Totals()
        self.deployments: dict[str, Deployment] = {}
        self._library = library
        self._suppliers: dict[Source, Supplier] = {}
        self._outbox = Outbox()
        counter = itertools.count()

        def new_id() -> str:
            return f"{boot_id}.{next(counter)}"

        self.roster = Roster(self._outbox, new_id)
        self.clients = Clients(settings, self._outbox, lambda: self.now)
        self._cluster = Cluster(self.roster, settings, self._outbox, self.totals, new_id)
        self._speed = status.Speedometer()
        self._needs_review = False

    def serve(self, order: ModelOrder, remembered: Model | None = None) -> None:
        """Serve a model. One that is remembered from before a restart is not looked up again, so it cannot change."""
        deployment = self.deployments[order.name] = Deployment(order, self._cluster, self.now, remembered is not None)

        def failed(error: ShardctlError) -> None:
            deployment.open_failure, self._needs_review = Failure.of(error), True

        def opened(reader: Reader) -> None:
            deployment.reader, self._needs_review = reader, True

        def described(model: Model) -> None:  # workers can load while the tokenizer does
            deployment.model, self._needs_review = model, True
            self._outbox.jobs.append(Job(partial(self._library.reader, model), opened, failed))

        if remembered:
            described(remembered)
        else:
            self._outbox.jobs.append(Job(partial(self._library.describe, order), described, failed))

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
            id = message.id if role and isinstance(message, m.Submit | m.Fetch | m.Drain) else None
            self._outbox.send(peer, m.Refused(Failure.of(error), id))

    def disconnected(self, peer: Peer) -> None:
        self.roster.disconnected(peer, self.now)
        self.clients.disconnected(peer)
        self._needs_review = True

    def tick(self) -> None:
        self.roster.expire(self.now)
        self.clients.expire()
        for deployment in self.deployments.values():
            if deployment.pipeline and (stage := deployment.pipeline.overdue(self.now)):
                self.roster.blame(stage.worker, f"spent {self.now - stage.busy_since:.0f} s on one step", self.now)
        self._speed.read(self.now, self.totals.generated_tokens)
        self._needs_review = True

    def settle(self) -> Outbox:
        """Act on all that has happened since the last call."""
        if self._needs_review:
            self._needs_review = False
            self._review()
        for deployment in self.deployments.values():
            if deployment.pipeline:
                deployment.pipeline.dispatch(self.now)
        return self._outbox.take()

    def status(self) -> Status:
        return Status(
            workers=tuple(status.describe_worker(w) for w in sorted(self.roster, key=lambda worker: worker.name)),
            models=tuple(status.describe_model(deployment) for deployment in self.deployments.values()),
            requests=status.count_requests(self.deployments.values(), sum(len(c.unread) for c in self.clients)),
            totals=self.totals,
            tokens_per_second=self._speed.rate,
        )

    def _handle(self, peer: Peer, message: m.FromClient | m.FromWorker, payload: Frame) -> None:
        match message:
            case m.StepDone() | m.StepFailed():
                self._on_step(peer, message, payload)
            case m.Heartbeat():
                self.roster.heartbeat(peer, message, self.now)
                self._needs_review = True
            case m.Attach():
                self.roster.attach(peer, message.link)
                self._needs_review = True
            case m.Fetch():
                self._supply(peer, message)
            case m.Hello():
                self.clients.hello(peer, message.topic)
            case _ if client := self.clients.heard_from(peer):
                self._on_client(client, message, payload)
            case _:
                self._outbox.send(peer, m.Forgotten())

    def _on_step(self, peer: Peer, result: m.StepDone | m.StepFailed, hidden: Frame) -> None:
        for deployment in self.deployments.values():
            pipeline = deployment.pipeline
            stage = pipeline.stage_at(peer) if pipeline and pipeline.epoch == result.epoch else None
            if not pipeline or not stage or stage.is_lost:
                continue
            try:
                if isinstance(result, m.StepFailed):
                    raise ProtocolError(f"failed at a step ({result.reason:.300})")
                for request in pipeline.advance(stage, result, hidden, self.now):
                    del deployment.requests[request]
            except ProtocolError as error:
                self.totals.dropped_messages += isinstance(result, m.StepDone)
                self.roster.blame(stage.worker, str(error), self.now)
                self._needs_review = True

    def _on_client(self, client: Client, message: m.FromClient, body: Frame) -> None:
        match message:
            case m.Ack():
                self.clients.acknowledge(client, message)
            case m.Submit():
                self.clients.submit(client, message, body, self._deployment(message.options.model))
                self.totals.requests += 1
            case m.Cancel():
                self.clients.cancel(client, message.id)
            case m.GetStatus():
                self._outbox.send(client.peer, m.StatusReply(message.id, self.status()))
            case m.Drain():
                self._drain(message.worker)
                self._outbox.send(client.peer, m.StatusReply(message.id, self.status()))

    def _deployment(self, name: str | None) -> Deployment:
        if not self.deployments:
            raise ModelNotFoundError("The broker serves no model. Start it with --model.")
        name = next(iter(self.deployments)) if name is None else name
        if deployment := self.deployments.get(name) or self.deployments.get(full_name(name)):
            return deployment
        raise ModelNotFoundError(f"The broker does not serve {name!r:.200}, only {', '.join(self.deployments)}.")

    def _supply(self, peer: Peer, fetch: m.Fetch) -> None:
        if not any(d.model and d.model.source == fetch.source for d in self.deployments.values()):
            # As after a restart, until the broker has opened its models again.
            raise OverloadedError(f"The broker does not serve that version of {fetch.source.location:.200}.")
        if fetch.source not in self._suppliers:
            self._suppliers[fetch.source] = self._library.supplier(fetch.source)
        job = Job(
            partial(self._suppliers[fetch.source].read, fetch.file, fetch.start, fetch.end),
            partial(self._outbox.send, peer, m.Fetched(fetch.id)),
            lambda error: self._outbox.send(peer, m.Refused(Failure.of(error), fetch.id)),
            is_transfer=True,
        )
        self._outbox.jobs.append(job)

    def _drain(self, name: str) -> None:
        worker = self.roster.named(name)
        if worker is None:
            present = ", ".join(worker.name for worker in self.roster) or "none"
            raise InvalidRequestError(f"There is no worker {name!r:.200}. Workers: {present}.")
        worker.is_draining = self._needs_review = True

    def _review(self) -> None:
        for deployment in self.deployments.values():
            deployment.review(self.now)
        for client in self.clients:
            self.clients.read_next(client)
        pipelines = [deployment.pipeline for deployment in self.deployments.values() if deployment.pipeline]
        # While a model is not placed, what workers hold of it may be wanted again.
        keep_others = len(pipelines) < len(self.deployments)
        for worker in self.roster:
            shards = {p.epoch: stage.spec for p in pipelines for stage in p.stages if stage.worker is worker}
            assignment = m.Assign(worker.link, shards, keep_others)
            if worker.is_draining and not shards:
                self.roster.dismiss(worker)
            elif assignment != worker.assignment:
                worker.assignment = assignment
                self._outbox.send(worker.control, assignment)


def _authorize(role: Role | None, message: m.Message) -> None:
    if role is None:
        raise AuthenticationError("This key has been replaced. `shardctl keys` on the broker's machine shows the new.")
    if role != "cluster" and isinstance(message, _NEEDS_CLUSTER_KEY):
        raise AuthenticationError("This is a client key, which only generates. Use the cluster key.")
