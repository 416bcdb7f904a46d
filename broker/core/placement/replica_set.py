"""Starting and stopping the pipelines of one model, and failing over when one loses a worker."""

import logging
from collections.abc import Callable, Mapping

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.planning import explain
from shardctl.broker.core.planning.plan import Replica
from shardctl.broker.core.serving.pipeline import Pipeline, PipelineContext, PipelineState
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.broker.core.serving.scheduler import Scheduler
from shardctl.broker.core.serving.speculator import DraftModel, Speculator
from shardctl.broker.core.serving.stage import Stage
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import LinkError, WorkerError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

# A request is failed when so many workers in a row have failed on it.
_MAX_WORKER_FAILURES = 2


class ReplicaSet:
    """The pipelines of one model, one for each replica.

    `on_change` is given a reason and the time whenever a pipeline starts, stops, becomes ready or ceases to be.
    """

    def __init__(
        self,
        options: ServeOptions,
        cluster: ClusterState,
        router: RequestRouter,
        on_change: Callable[[str, float], None],
        find_draft_model: Callable[[], DraftModel | None],
    ) -> None:
        self.pipelines: list[Pipeline] = []
        self.model: Model | None = None  # with the context that all its pipelines have, or last had
        self.has_stopped_any = False
        self.last_loss = ""  # a sentence on the last worker that was lost or drained, if no pipeline has started since
        self._options = options
        self._needed_count = options.replicas or 1  # any more are spare
        self._cluster = cluster
        self._router = router
        self._on_change = on_change
        self._find_draft_model = find_draft_model

    @property
    def ready(self) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines if pipeline.is_ready]

    @property
    def staying(self) -> list[Pipeline]:
        """The pipelines that have no draining worker."""
        return [pipeline for pipeline in self.pipelines if not pipeline.is_draining]

    @property
    def note(self) -> str | None:
        """Why the placement is not what the options ask for, if it is not."""
        placement = tuple(pipeline.planned for pipeline in self.pipelines)
        note = explain.departure(self.model, self._options, placement) if self.model else None
        if not note:
            return None
        for pipeline in self.pipelines:
            for rank in pipeline.ranks:
                if rank.worker.rank_link_failure:
                    return f"{note} {rank.worker.rank_link_failure}"
        return note

    def start(self, model: Model, replica: Replica, workers: Mapping[str, Worker], now: float) -> None:
        cluster = self._cluster
        pipeline = Pipeline(
            serve_options=self._options,
            epoch=cluster.new_id(),
            model=model,
            planned=replica,
            workers=workers,
            context=PipelineContext(cluster.settings, cluster.outbox, cluster.totals, self._make_scheduler),
            now=now,
        )
        self.model = model
        self.pipelines.append(pipeline)
        cluster.add_pipeline(pipeline)
        if len(self.pipelines) > self._needed_count:
            pipeline.mark_spare()
        self.last_loss = ""

        layers = ", ".join(map(_describe_stage, pipeline.stages))
        log.info("placed %s: layers %s", self._options.id, layers)
        engines = {(rank.worker.capabilities.engine, rank.worker.capabilities.numerics) for rank in pipeline.ranks}
        if len(engines) > 1:
            log.warning("its workers differ in engine or version, so answers may change with the split")
        self._on_change(f"Placed layers {layers}.", now)

    def stop(self, pipeline: Pipeline, reason: str, now: float) -> None:
        """End a pipeline's epoch. Its requests wait for another."""
        pipeline.stop()
        self._router.release(pipeline)
        self.pipelines.remove(pipeline)
        self._cluster.remove_pipeline(pipeline)
        self.has_stopped_any = True
        for remaining in self.pipelines:  # until the next check
            remaining.mark_needed()
        self._on_change(reason, now)

    def stop_all(self, reason: str, now: float) -> None:
        """Stop for good, or until the model is placed afresh."""
        for pipeline in list(self.pipelines):
            self.stop(pipeline, reason, now)
        self.model = None
        self.last_loss = ""

    def evict(self, pipeline: Pipeline, now: float) -> None:
        requests = list(pipeline.requests)
        self.stop(pipeline, "Another model took its memory.", now)
        for request in requests:
            self._router.route(request, self.pipelines)
        self._cluster.request_review()

    def check(self, now: float) -> None:
        """Stop the pipelines that have lost a worker, and put to use those that have become ready."""
        ready_before = self.ready
        for pipeline in list(self.pipelines):
            self._check_pipeline(pipeline, now)
        if any(pipeline.is_ready for pipeline in self.staying):
            for pipeline in list(self.pipelines):
                if pipeline.is_draining:
                    self.stop(pipeline, "Another replica took over from a draining worker.", now)
        if self.ready != ready_before:
            self._router.reroute_waiting(self.pipelines)
        self._choose_spares()

    def finish_draining(self, now: float) -> None:
        """With no worker to take over, stop each draining pipeline once the requests that have begun are done."""
        for pipeline in list(self.pipelines):
            pipeline.pool.stop_admitting()
            requests = [request for request, route in self._router.routes.items() if route in (pipeline, None)]
            if not any(request.has_begun for request in requests):
                self.last_loss = "A worker was drained."
                self.stop(pipeline, self.last_loss, now)

    def _make_scheduler(self, pipeline: Pipeline) -> Scheduler:
        return Scheduler(
            pool=pipeline.pool,
            limits=pipeline.limits,
            speculator=Speculator(self._options.draft != "off", self._find_draft_model),
            chunk_tokens=self._cluster.settings.chunk_tokens,
            has_one_worker=len(pipeline.ranks) == 1,
            totals=self._cluster.totals,
        )

    def _choose_spares(self) -> None:
        best_first = sorted(
            self.staying, key=lambda each: (not each.is_training, not each.is_ready, each.planned_seconds)
        )
        for pipeline in self.pipelines:
            pipeline.mark_needed()
        for pipeline in best_first[self._needed_count :]:
            pipeline.mark_spare()

    def _check_pipeline(self, pipeline: Pipeline, now: float) -> None:
        if stage := pipeline.lost_stage:
            self._fail_over(pipeline, stage, now)
            return
        state_before = pipeline.state
        pipeline.update_readiness()
        if pipeline.state is not state_before:
            reason = "Its shards are loaded." if pipeline.is_ready else "A worker no longer has its shard loaded."
            self._on_change(reason, now)
        for rank in pipeline.ranks:
            worker = rank.worker
            report = worker.shard_report(pipeline.epoch)
            if report and (failure := report.failure):
                log.warning("worker %r cannot load its shard: %s", worker.name, failure.message)
                if failure.code == LinkError.code:
                    worker.record_rank_link_failure(failure.message)
                else:
                    worker.record_load_failure(pipeline.model, failure, now)
                self.stop(pipeline, f"Worker {worker.name!r} cannot load its shard: {failure.message}", now)
                return

    def _fail_over(self, pipeline: Pipeline, stage: Stage, now: float) -> None:
        self.last_loss = stage.loss
        log.warning("%s Recovering requests %s", stage.loss, [request.stream.id for request in pipeline.requests])
        # One loss can take two pipelines, if its successor was placed before the broker knew which rank had died.
        if pipeline.state is not PipelineState.LOADING:
            self._cluster.totals.count_failover()
        self.stop(pipeline, stage.loss, now)
        if pipeline.is_bystander or not stage.queue:
            return
        for request, rows in stage.queue[0].suspects.items():
            request.record_worker_failure(rows)
            if request.worker_failures >= _MAX_WORKER_FAILURES:
                self._router.fail(request, WorkerError(f"Two workers in a row failed on this request. {stage.loss}"))


def _describe_stage(stage: Stage) -> str:
    spec = stage.ranks[0].spec
    workers = " + ".join(repr(rank.worker.name) for rank in stage.ranks)
    return f"{spec.start}-{spec.end - 1} on {workers}"
