"""Keeps a model's draft model on a worker, for as long as there is room for it."""

import logging
import math

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.planning import draft_host
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.serving.draft_scheduler import DraftScheduler
from shardctl.broker.core.serving.pipeline import Pipeline, PipelineContext
from shardctl.broker.core.serving.request import Request
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import Totals

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# Streams go on without a draft model that has taken this long over a step.
_PATIENCE_SECONDS = 1.0


class DraftPlacer:
    """The one pipeline of a draft model. No request depends on it, so it gives way to any other.

    `targets` is the live list of the pipelines that it drafts for.
    """

    def __init__(self, options: ServeOptions, model: Model, cluster: ClusterState, targets: list[Pipeline]) -> None:
        self.model = model  # with its full context
        self.pipeline: Pipeline | None = None
        self.note: str | None = None  # why it has no pipeline
        self._options = options
        self._cluster = cluster
        self._targets = targets
        self._scheduler: DraftScheduler | None = None
        self._retry_at = -math.inf

    def find(self) -> DraftScheduler | None:
        """Its scheduler, if it is ready and keeps up."""
        if not (self.pipeline and self.pipeline.is_ready):
            return None
        (stage,) = self.pipeline.stages
        is_late = stage.queue and self._cluster.now > stage.busy_since + _PATIENCE_SECONDS
        return None if is_late else self._scheduler

    def update(self, now: float) -> None:
        """To be called after the other pipelines have been placed."""
        if self.pipeline and (reason := self._why_to_stop(self.pipeline, now)):
            self.stop(reason)
        if self.pipeline:
            self.pipeline.update_readiness()
        elif self._targets and now >= self._retry_at:
            self._start(now)

    def stop(self, reason: str) -> None:
        if self.pipeline:
            log.info("stopped the draft model of %s: %s", self._options.id, reason)
            self.pipeline.stop()
            self._cluster.remove_pipeline(self.pipeline)
            self.pipeline = self._scheduler = None

    def _why_to_stop(self, pipeline: Pipeline, now: float) -> str | None:
        worker = pipeline.ranks[0].worker
        if stage := pipeline.lost_stage:
            return stage.loss
        report = worker.shard_report(pipeline.epoch)
        if report and report.failure:
            worker.record_load_failure(self.model, report.failure, now)
        if why := machines.why_unusable(worker, self.model, now):
            return f"Worker {worker.name!r} is out because {why}."
        if memory_taken(self._cluster.pipelines.values())[worker] > worker.capabilities.memory_bytes:
            return "The model itself needs its memory."
        return None

    def _start(self, now: float) -> None:
        cluster = self._cluster
        usable = machines.usable(cluster.registry, self.model, now)
        workers = {worker.name: worker for worker in usable if worker.is_trusted(self.model, now)}
        others = memory_taken(other for other in cluster.pipelines.values() if other not in self._targets)
        target = Plan(self._targets[0].model, tuple(pipeline.as_measured() for pipeline in self._targets))
        plan = draft_host.place(self.model, machines.describe(list(workers.values()), self.model, others), target)
        if not plan.placement:
            self._retry_at = now + _RETRY_SECONDS
            self.note = self._why_unplaced(now)
            return
        self.note = None
        self.pipeline = Pipeline(
            serve_options=self._options,
            epoch=cluster.new_id(),
            model=plan.model,
            planned=plan.placement[0],
            workers=workers,
            context=PipelineContext(cluster.settings, cluster.outbox, Totals(), self._make_scheduler),
            now=now,
        )
        self.pipeline.mark_spare()
        cluster.add_pipeline(self.pipeline)
        log.info("placed the draft model of %s on %r", self._options.id, self.pipeline.ranks[0].worker.name)

    def _why_unplaced(self, now: float) -> str:
        for worker in self._cluster.registry:
            if failure := worker.recent_load_failure(self.model, now):
                return f"It runs without its draft model, which failed on worker {worker.name!r}: {failure.message}"
        return draft_host.no_room(self.model)

    def _make_scheduler(self, pipeline: Pipeline) -> DraftScheduler:
        vocabulary = self._targets[0].model.architecture.vocabulary
        self._scheduler = DraftScheduler(pipeline, vocabulary, self._running)
        return self._scheduler

    def _running(self) -> list[Request]:
        return [request for target in self._targets for request in target.pool.running]
