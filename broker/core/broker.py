"""The entry to the core: every message, disconnection and tick comes in here."""

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

from shardctl.broker.core import status
from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.commands.load import Loader, PendingLoad
from shardctl.broker.core.commands.plan import PlanReporter
from shardctl.broker.core.interfaces import ModelResolver
from shardctl.broker.core.outbox import Job, Outbox, Peer
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.serving.client_session import ClientSession
from shardctl.broker.core.serving.clients import ClientRegistry
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.tokenizer_queries import TokenizerQueries
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.training.jobs import TrainingJobs
from shardctl.broker.core.workers import watchdog
from shardctl.broker.core.workers.assignments import send_assignments
from shardctl.broker.core.workers.registry import WorkerRegistry
from shardctl.broker.core.workers.weight_sources import WeightSources
from shardctl.shared.errors import (
    AuthenticationError,
    Failure,
    InvalidRequestError,
    ProtocolError,
    ShardctlError,
    WorkerError,
)
from shardctl.shared.models.spec import Source
from shardctl.shared.net.keys import Role
from shardctl.shared.protocol import messages as m
from shardctl.shared.protocol.codec import Frame, VersionError, decode_for_broker
from shardctl.shared.protocol.status import PlanReport, StandbyStatus, Status, Totals

log = logging.getLogger(__name__)

_NEEDS_CLUSTER_KEY = (*get_args(m.FromWorker), *get_args(m.AdminCommand), m.Train)
_HAS_PAYLOAD = (m.StepDone, m.TaskDone, m.Submit, m.Train, m.Detokenize)
# A review takes time for each worker. With more than this many, news that is not a loss waits for the next tick.
_SMALL_CLUSTER_WORKERS = 64


class Broker:
    """The broker's logic, without I/O. Call `set_time`, tell it what happened, and then do what `settle` returns.

    `boot_id` makes its epochs differ from those before a restart. The keys of ranks are derived from `secret`.
    """

    def __init__(self, *, boot_id: str, secret: bytes, resolver: ModelResolver, settings: BrokerSettings) -> None:
        self._now = 0.0
        self._secret = secret
        self._outbox = Outbox()
        self._token_rate = status.RateMeter()
        counter = itertools.count()

        def new_id() -> str:
            return f"{boot_id}.{next(counter)}"

        self.describe_standby: Callable[[], StandbyStatus | None] = lambda: None  # for a `PairedBroker` to set
        self.totals = Totals()
        self.registry = WorkerRegistry(self._outbox, new_id)
        self.clients = ClientRegistry(boot_id, settings, self._outbox, clock=lambda: self._now)
        self._cluster = ClusterState(
            registry=self.registry,
            settings=settings,
            outbox=self._outbox,
            totals=self.totals,
            new_id=new_id,
            evict=self._evict,
            displace=self._displace,
            demands=lambda: [demand for each in self.models.all_current if (demand := each.demand(self._now))],
        )
        self.models = Catalogue(self._cluster, resolver, clock=lambda: self._now)
        self._plans = PlanReporter(self._cluster, self.models, resolver, clock=lambda: self._now)
        self._loader = Loader(self._cluster, self.models, resolver, self._plans)
        self._weight_sources = WeightSources(resolver)
        self._training = TrainingJobs(self._cluster, self.models, self.clients, clock=lambda: self._now)
        self._tokenizer_queries = TokenizerQueries(self._outbox, self.status)

    def set_time(self, now: float) -> None:
        """`now` is in seconds since the broker started."""
        self._now = now

    def receive(self, peer: Peer, role: Role | None, header: bytes, payloads: Sequence[Frame]) -> None:
        """Handle a message. `role` is that of the peer's key, or None if that key has been rotated."""
        try:
            message = decode_for_broker(header)
            expected = 1 if isinstance(message, _HAS_PAYLOAD) else 0
            if len(payloads) != expected:
                raise ProtocolError(f"{type(message).__name__} came with {len(payloads)} payloads, not {expected}.")
        except ProtocolError as error:
            self.totals.count_dropped_messages(1)
            log.debug("dropped a message: %s", error)
            if isinstance(error, VersionError):
                self._refuse(peer, None, error)
            return
        try:
            _authorize(role, message)
            self._handle(peer, message, payloads[0] if payloads else b"")
        except ShardctlError as error:
            if role and isinstance(
                message, m.Submit | m.Fetch | m.Train | m.Detokenize | m.GetTokenizer | m.AdminCommand
            ):
                self._refuse(peer, message.id, error)
            else:
                self._refuse(peer, None, error)

    def disconnected(self, peer: Peer) -> None:
        self.registry.disconnected(peer, self._now)
        self.clients.disconnected(peer)
        self._tokenizer_queries.disconnected(peer)
        self._cluster.request_review()

    def tick(self) -> None:
        """Notice what has timed out. To be called several times a second."""
        self.registry.expire(self._now)
        self.clients.expire_leases()
        watchdog.blame_overdue_workers(self._cluster, self._now)
        self._training.blame_overdue_workers()
        self._token_rate.record(self._now, self.totals.generated_tokens)
        self._cluster.request_review()

    def settle(self) -> Outbox:
        """Act on all that has happened since the last call, and return what is to be sent and run."""
        if self._cluster.take_review_request():
            self._review()
        self._cluster.dispatch(self._now)
        return self._outbox.take()

    def status(self) -> Status:
        workers = sorted(self.registry, key=lambda worker: worker.name)
        return Status(
            workers=tuple(status.describe_worker(worker, self._training.memory_on(worker)) for worker in workers),
            models=tuple(status.describe_model(deployment, self._now) for deployment in self.models),
            requests=status.count_requests([*self.models, *self.models.outgoing], self.clients),
            totals=self.totals,
            tokens_per_second=self._token_rate.rate,
            standby=self.describe_standby(),
        )

    def _handle(self, peer: Peer, message: m.FromClient | m.FromWorker, payload: Frame) -> None:
        match message:
            case m.StepDone():
                self._on_step_done(peer, message, payload)
            case m.StepFailed():
                self._on_step_failed(peer, message)
            case m.TaskDone():
                self._training.on_task_done(peer, message, payload)
            case m.Heartbeat():
                if self.registry.heartbeat(peer, message, self._now):
                    self._review_if_small()
            case m.Attach():
                self.registry.attach(peer, message.link)
                self._review_if_small()
            case m.Ping():
                self._outbox.send(peer, m.Pong())
            case m.Fetch():
                self._on_fetch(peer, message)
            case m.Hello():
                self.clients.hello(peer, message.topic)
            case _ if client := self.clients.heard_from(peer):
                self._on_client_message(client, message, payload)
            case _:
                self._outbox.send(peer, m.Forgotten())

    def _on_step_done(self, peer: Peer, done: m.StepDone, hidden: Frame) -> None:
        pipeline = self._cluster.pipelines.get(done.epoch)
        if not pipeline or not (sender := pipeline.find_rank(peer)):
            return
        stage, rank = sender
        try:
            ended = pipeline.advance(stage, rank, done, hidden, self._now)
        except ProtocolError as error:
            self.totals.count_dropped_messages(1)
            watchdog.blame(self._cluster, pipeline, rank.worker, str(error), self._now)
            self._cluster.request_review()
            return
        for request in ended:
            self.models.current(pipeline.model_name).remove(request)

    def _on_step_failed(self, peer: Peer, failed: m.StepFailed) -> None:
        pipeline = self._cluster.pipelines.get(failed.epoch)
        if not pipeline or not (sender := pipeline.find_rank(peer)):
            return
        stage, rank = sender
        if failed.is_link and len(stage.ranks) > 1:
            stage.record_link_failure(rank, failed.reason)
        elif pipeline.model.drafts_for:  # no reason to take the worker from the model itself
            error = WorkerError(f"A step failed ({failed.reason:.300}).")
            rank.worker.record_load_failure(pipeline.model, Failure.of(error), self._now)
        else:
            watchdog.blame(self._cluster, pipeline, rank.worker, f"failed at a step ({failed.reason:.300})", self._now)
        self._cluster.request_review()

    def _on_fetch(self, peer: Peer, fetch: m.Fetch) -> None:
        weights = self._weight_sources.find(fetch.source, self._served_sources())
        job = Job(
            partial(weights.read, fetch.file, fetch.start, fetch.end),
            done=partial(self._outbox.send, peer, m.Fetched(fetch.id)),
            failed=partial(self._refuse, peer, fetch.id),
            is_transfer=True,
        )
        self._outbox.run(job)

    def _on_client_message(self, client: ClientSession, message: m.FromClient, body: Frame) -> None:
        peer = client.peer
        match message:
            case m.Ack():
                self.clients.acknowledge(client, message)
            case m.Submit():
                deployment = self.models.find(message.options.model, message.options.embed)
                self.clients.submit(client, message, body, deployment)
                self.totals.count_request()
            case m.Cancel(id):
                self.clients.cancel(client, id)
            case m.Train():
                self._training.call(client, message, body)
            case m.GetStatus(id):
                self._send_status(peer, id)
            case m.Detokenize() | m.GetTokenizer():
                self._tokenizer_queries.add(peer, message, body, self.models.find(message.model))
            case m.GetRequests(id):
                submissions = (submission for _, submission in self.clients.open_submissions())
                requests = status.describe_requests(submissions, self._now)
                self._outbox.send(peer, m.StatusReply(id, self.status(), requests=requests))
            case m.CancelRequest(id, number):
                self.clients.cancel_for_operator(number)
                self._send_status(peer, id)
            case m.GetPlan(id, options):
                self._plans.plan(options, partial(self._send_status, peer, id), partial(self._refuse, peer, id))
            case m.Drain(id, worker_name):
                self._drain(worker_name)
                self._send_status(peer, id)
            case m.Load(id):
                call = PendingLoad(message, partial(self._send_status, peer, id), partial(self._refuse, peer, id))
                self._loader.load(call)
            case m.Unload(id, model_name):
                self.models.unload(model_name)
                self._send_status(peer, id)

    def _send_status(self, peer: Peer, id: str, plan: PlanReport | None = None) -> None:
        self._outbox.send(peer, m.StatusReply(id, self.status(), plan))

    def _refuse(self, peer: Peer, id: str | None, error: ShardctlError) -> None:
        """Refuse one request or, without `id`, the connection."""
        self._outbox.send(peer, m.Refused(Failure.of(error), id))

    def _drain(self, name: str) -> None:
        worker = self.registry.named(name)
        if worker is None:
            present = ", ".join(worker.name for worker in self.registry) or "none"
            raise InvalidRequestError(f"There is no worker {name!r:.200}. Workers: {present:.1000}.")
        self.registry.drain(worker)
        self._cluster.request_review()

    def _evict(self, pipeline: Pipeline) -> None:
        self.models.current(pipeline.model_name).evict(pipeline, self._now)

    def _displace(self, name: str, newcomer: str) -> None:
        self.models.current(name).become_idle(f"It gave way to {newcomer}.", self._now)

    def _served_sources(self) -> set[Source]:
        return {source for deployment in (*self.models, *self.models.outgoing) for source in deployment.sources}

    def _review_if_small(self) -> None:
        if len(self.registry) <= _SMALL_CLUSTER_WORKERS:
            self._cluster.request_review()

    def _review(self) -> None:
        """Bring pipelines, waiting prompts and assignments in line with the workers and models that there are now."""
        now = self._now
        if self.models.outgoing:
            self.models.close_outgoing(submission.deployment for _, submission in self.clients.open_submissions())
        self._weight_sources.keep_only(self._served_sources())
        deployments = self.models.all_current
        for deployment in deployments:
            deployment.check_pipelines(now)
        self._training.review()
        for deployment in deployments:
            deployment.follow_usage(now)
        for deployment in deployments:
            is_memory_claimed = any(other.lifecycle.claims_memory(now) for other in deployments)
            deployment.update_placement(now, is_memory_claimed)
        for deployment in deployments:
            deployment.update_draft(now)
        for client in self.clients:
            self.clients.tokenize_next(client)
        self._tokenizer_queries.review()
        unsettled = {model for each in deployments if each.is_unsettled(now) for model in each.held_models}
        send_assignments(self._cluster, unsettled, self._secret)


def _authorize(role: Role | None, message: m.Message) -> None:
    if role is None:
        raise AuthenticationError(
            "This key has been replaced. Run `shardctl keys` on the broker's machine to see the new one."
        )
    if role != "cluster" and isinstance(message, _NEEDS_CLUSTER_KEY):
        raise AuthenticationError("This is a client key, which only generates. Use the cluster key.")
