"""The training jobs of all clients, from their beginning until they end or lose a worker."""

import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.outbox import Peer
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.client_session import ClientSession
from shardctl.broker.core.serving.clients import ClientRegistry
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.stage import StageRank
from shardctl.broker.core.training.admission import choose_pipeline, needed_bytes
from shardctl.broker.core.training.job import Answer, TrainingJob
from shardctl.broker.core.training.tasks import StageTasks
from shardctl.broker.core.workers import watchdog
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import (
    CapacityError,
    Failure,
    InvalidRequestError,
    JobInterruptedError,
    OverloadedError,
    ShardctlError,
)
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol import training as t
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Refused, TaskDone, Train, Trained

log = logging.getLogger(__name__)

# A pass forward, again, and back, at a speed that no machine is taken to fall below.
_SECONDS_PER_WEIGHT_AND_TOKEN = 3 / 2e9
# For each task and each pause within one, since kernels may have to be compiled.
_LEAST_ALLOWED_SECONDS = 120.0


class TrainingJobs:
    """A client has one job at most, and so has a model."""

    def __init__(
        self, cluster: ClusterState, models: Catalogue, clients: ClientRegistry, clock: Callable[[], float]
    ) -> None:
        self._cluster = cluster
        self._models = models
        self._clients = clients
        self._clock = clock
        self._by_client: dict[ClientSession, TrainingJob] = {}
        self._task_ids = itertools.count()

    def call(self, client: ClientSession, train: Train, payload: Frame) -> None:
        job = self._by_client.get(client)
        if job and job.open_call and not isinstance(train.call, t.End | t.Begin):
            raise InvalidRequestError("A training job takes one call at a time.")
        answer = partial(self._answer, client, train.id)
        match train.call:
            case t.End():
                self._end(job, "The job was ended.")
                answer(t.CallResult())
                return
            case t.Begin():
                self._end(job, "Another job began.")
                job = self._begin(client, train.call)
                job.prepare(answer)
            case _ if job is None:
                raise JobInterruptedError("The job has lost a worker or its broker.")
            case t.Report(progress):
                job.deployment.training = t.TrainingStatus(is_running=True, progress=progress)
                answer(t.CallResult())
                return
            case call:
                _start(job, call, payload, answer)
        job.open_call = train.id
        job.last_active_at = self._clock()

    def on_task_done(self, peer: Peer, done: TaskDone, payload: Frame) -> None:
        for job in self._by_client.values():
            if job.tasks.awaits(peer, done):
                job.last_active_at = self._clock()
                if done.failure:
                    self._stop(job, done.failure.error())
                else:
                    job.tasks.finish(done, payload)
                return

    def memory_on(self, worker: Worker) -> int:
        ranks = (rank for job in self._by_client.values() for rank in job.pipeline.ranks)
        return sum(rank.training_bytes for rank in ranks if rank.worker is worker)

    def blame_overdue_workers(self) -> None:
        now = self._clock()
        for job in self._by_client.values():
            worker = job.tasks.slowest_worker
            if worker is None:
                continue
            if any(shard.state == "loading" for shard in worker.shards):  # it takes no task meanwhile
                job.last_active_at = now
            elif now - job.last_active_at > _allowed_seconds(job, _all_weights(job)):
                reason = f"spent {now - job.last_active_at:.0f} s on one pass of training"
                watchdog.blame(self._cluster, job.pipeline, worker, reason, now)

    def review(self) -> None:
        """End the jobs whose client or pipeline is gone."""
        for job in list(self._by_client.values()):
            if not self._clients.is_connected(job.client):
                self._end(job, "Its client has left.")
            elif not job.pipeline.is_ready:
                lost = job.pipeline.lost_stage
                self._end(job, lost.loss if lost else f"{job.deployment.name} has moved to other workers.")

    def _begin(self, client: ClientSession, begin: t.Begin) -> TrainingJob:
        deployment = self._models.find(begin.model)
        if any(job.deployment is deployment for job in self._by_client.values()):
            raise OverloadedError(f"{deployment.name} is being trained already. Try again when that job has ended.")
        deployment.reserve(self._clock())
        pipeline = self._choose_pipeline(deployment, begin.spec)
        tasks = StageTasks(pipeline, self._cluster.outbox, self._task_ids)
        job = self._by_client[client] = TrainingJob(client, deployment, pipeline, begin.spec, tasks)
        for rank in pipeline.ranks:
            rank.training_bytes = needed_bytes(pipeline, rank, begin.spec)
            rank.worker.training_pauses[pipeline.epoch] = _allowed_seconds(job, _weights_between_pauses(rank))
        log.info("training %s on %s", deployment.name, [rank.worker.name for rank in pipeline.ranks])
        return job

    def _choose_pipeline(self, deployment: Deployment, spec: TrainingSpec) -> Pipeline:
        """Idle on-demand models on its workers give way to the job, the least recently used first."""
        cluster = self._cluster
        workers = memory_taken(deployment.pipelines).keys()
        idle = [demand for demand in cluster.demands() if demand.may_give_way and not demand.is_busy]
        for demand in sorted(idle, key=lambda demand: demand.last_used_at):
            if workers & memory_taken(demand.pipelines).keys():
                with suppress(CapacityError):
                    return choose_pipeline(cluster, deployment, spec)
                cluster.displace(demand.options.id, deployment.name)
        return choose_pipeline(cluster, deployment, spec)

    def _answer(self, client: ClientSession, id: str, result: t.CallResult) -> None:
        if job := self._by_client.get(client):
            job.open_call = None
        self._cluster.outbox.send(client.peer, Trained(id, result))

    def _end(self, job: TrainingJob | None, reason: str) -> None:
        if job:
            self._stop(job, JobInterruptedError(reason))

    def _stop(self, job: TrainingJob, error: ShardctlError) -> None:
        """Refuse its open call, and give its memory back."""
        log.info("training %s ended: %s", job.deployment.name, error)
        del self._by_client[job.client]
        if job.open_call:
            self._cluster.outbox.send(job.client.peer, Refused(Failure.of(error), job.open_call))
        is_busy = job.tasks.slowest_worker is not None
        if job.pipeline.is_ready:  # otherwise the end of the epoch does it
            job.tasks.send_to_all(t.End(), lambda _: None)
        for rank in job.pipeline.ranks:
            rank.training_bytes = 0
            pause = rank.worker.training_pauses.pop(job.pipeline.epoch)
            if is_busy and not rank.is_lost:
                rank.worker.allow_busy_until(self._clock() + pause)
        if status := job.deployment.training:
            job.deployment.training = t.TrainingStatus(is_running=False, progress=status.progress)
        self._cluster.registry.invalidate_plans()


def _start(
    job: TrainingJob, call: t.TrainOn | t.Validate | t.PutState | t.GetState, body: Frame, answer: Answer
) -> None:
    match call:
        case t.TrainOn():
            job.train(call, body, answer)
        case t.Validate():
            job.validate(body, answer)
        case _:
            job.move_state(call, body, answer)


def _allowed_seconds(job: TrainingJob, weights: int) -> float:
    return _LEAST_ALLOWED_SECONDS + _SECONDS_PER_WEIGHT_AND_TOKEN * weights * job.spec.micro_batch_tokens


def _all_weights(job: TrainingJob) -> int:
    specs = [rank.spec for rank in job.pipeline.ranks]
    return specs[-1].table_weights + sum(layer.multiply_adds for spec in specs for layer in spec.layer_sizes)


def _weights_between_pauses(rank: StageRank) -> int:
    """A worker that trains takes up steps after each layer, and after the head."""
    return max(rank.spec.table_weights, *(layer.multiply_adds for layer in rank.spec.layer_sizes))
