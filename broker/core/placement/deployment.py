"""One served model: its requests, and the pipelines that run them, which change as workers come and go."""

import logging
import math

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.interfaces import PinnedModel, Reader
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.capacity_wait import CapacityWait, describe_lack
from shardctl.broker.core.placement.eviction import make_room
from shardctl.broker.core.placement.replanner import Proposal, Replanner
from shardctl.broker.core.planning import explain, partition
from shardctl.broker.core.planning.costs import Replica
from shardctl.broker.core.serving import routing
from shardctl.broker.core.serving.pipeline import Pipeline, PipelineContext, Stage
from shardctl.broker.core.serving.request import Request
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.errors import CapacityError, Failure, LinkError, ShardctlError, WorkerError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

_STRIKES_TO_FAIL = 2
# After a move for speed alone, the next must wait this long, and each later one twice as long.
_FIRST_DWELL_SECONDS = 60.0


class Deployment:
    def __init__(self, order: ServeOptions, cluster: Cluster, now: float, remembered: PinnedModel | None) -> None:
        is_remembered = remembered is not None
        self.order = order
        self.pinned = remembered
        self.model: Model | None = None
        self.reader: Reader | None = None
        self.pipelines: list[Pipeline] = []
        # Oldest first, each with its pipeline once one is ready for it.
        self.requests: dict[Request, Pipeline | None] = {}
        # Why there is no pipeline, and whether waiting for that to pass has been given up.
        self.problem: Failure | None = None
        self.has_failed = False
        self.open_failure: Failure | None = None
        self._cluster = cluster
        self._replanner = Replanner(order, cluster)
        self._was_placed = self._was_ready = self._awaits_idle = False
        # Once it has run, the memory that it loses is kept for it while its requests would wait.
        self._has_claim = is_remembered
        self._shortage = CapacityWait(cluster.settings.capacity_wait, now)
        self._shortfall = self._last_loss = ""
        self._grace_until = now + is_remembered * cluster.settings.restart_grace
        self._dwell, self._dwell_until = _FIRST_DWELL_SECONDS, -math.inf

    @property
    def note(self) -> str | None:
        note = explain.departure(self.order, tuple(pipeline.planned for pipeline in self.pipelines))
        troubles = (rank.worker.rank_trouble for pipeline in self.pipelines for rank in pipeline.ranks)
        return note and f"{note} {next(filter(None, troubles), '')}".rstrip()

    @property
    def is_recovering(self) -> bool:
        return self._has_claim and not (self.pipelines or self.has_failed or self.open_failure)

    def is_unsettled(self, now: float) -> bool:
        """Whether shards that are not in use now may be wanted again in a moment."""
        return not self.open_failure and (
            not self.pipelines or now < self._grace_until or not self._replanner.is_up_to_date
        )

    def add(self, request: Request) -> None:
        self.requests[request] = None
        if self.open_failure:
            self.fail(request, self.open_failure.error())
        else:
            self._route(request)

    def remove(self, request: Request) -> None:
        if pipeline := self.requests.pop(request):
            del pipeline.requests[request]
            if not request.stream.is_closed:
                pipeline.pool.remove(request, keep_prefix=False)

    def fail(self, request: Request, error: ShardctlError) -> None:
        if request in self.requests:
            self.remove(request)
            request.stream.fail(error)

    def close(self, failure: Failure, now: float) -> None:
        self.open_failure, self._cluster.needs_review = self.open_failure or failure, True
        for request in list(self.requests):
            self.fail(request, failure.error())
        for pipeline in list(self.pipelines):
            self._tear_down(pipeline, now)

    def check(self, now: float) -> None:
        """Give up the pipelines that have lost a worker, and put to use those that have become ready."""
        was_ready = [pipeline for pipeline in self.pipelines if pipeline.is_ready]
        for pipeline in list(self.pipelines):
            self._check_stages(pipeline, now)
        if any(pipeline.is_ready and not pipeline.is_draining for pipeline in self.pipelines):
            for pipeline in [pipeline for pipeline in self.pipelines if pipeline.is_draining]:
                self._tear_down(pipeline, now)
        if was_ready != [pipeline for pipeline in self.pipelines if pipeline.is_ready]:
            for request, its in list(self.requests.items()):
                if its is None or request not in its.pool.running:
                    self._route(request)
        spare = sorted(self._staying, key=lambda p: (not p.is_ready, p.planned_seconds))[self.order.replicas or 1 :]
        for pipeline in self.pipelines:
            pipeline.is_spare = False
        for pipeline in spare:
            pipeline.is_spare = True

    def plan(self, now: float, is_any_recovering: bool) -> None:
        """Bring the pipelines in line with the workers that are present."""
        model = self.model
        if model is None or self.open_failure:
            return
        proposal = self._replanner.take(now)
        if is_any_recovering and not (self.pipelines or self.is_recovering):
            self._replanner.forget()
            if self.problem:
                self._go_without(model, not self._cluster.has_gathered, now)
            return
        if proposal:
            self._follow(model, proposal, now)
        if self._awaits_idle and not self.requests:
            self._awaits_idle = False
            self._replanner.forget()
        if not self.pipelines and any(w.is_attaching(now) and w.held(model) for w in self._cluster.registry):
            return  # a moment's wait costs less than moving its weights
        is_gathering = self._gather(model, now)
        if not is_gathering:
            self._replanner.consult(model, self._staying, now)
        if not self.pipelines and (is_gathering or self._replanner.is_up_to_date):
            self._go_without(model, is_gathering, now)
        elif self._shortfall and self._replanner.is_up_to_date and not self._staying:
            self._finish_and_leave(now)

    @property
    def _staying(self) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines if not pipeline.is_draining]

    def _route(self, request: Request) -> None:
        if earlier := self.requests[request]:
            del earlier.requests[request]
            earlier.pool.remove(request, keep_prefix=False)
        pipeline = self.requests[request] = routing.choose(self.pipelines, request)
        if pipeline:
            pipeline.requests[request] = self._cluster.active[pipeline] = None
            pipeline.pool.add(request)

    def _check_stages(self, pipeline: Pipeline, now: float) -> None:
        if lost := next((stage for stage in pipeline.stages if stage.loss), None):
            self._fail_over(pipeline, lost, now)
            return
        reports = [rank.worker.report(pipeline.epoch) for rank in pipeline.ranks]
        pipeline.is_ready = all(report and report.state == "ready" for report in reports)
        if pipeline.is_ready:
            pipeline.was_ready = self._was_ready = self._has_claim = True
            self._shortage.ready()
        for rank, report in zip(pipeline.ranks, reports, strict=True):
            if report and (failure := report.failure):
                log.warning("worker %r cannot load its shard: %s", rank.worker.name, failure.message)
                if failure.code == LinkError.code:
                    rank.worker.rank_trouble = failure.message
                else:
                    rank.worker.failed_to_load(pipeline.model, failure, now)
                self._tear_down(pipeline, now)
                return

    def _fail_over(self, pipeline: Pipeline, stage: Stage, now: float) -> None:
        self._last_loss = stage.loss
        log.warning("%s Recovering requests %s", stage.loss, [request.stream.id for request in pipeline.requests])
        # One loss can take two pipelines, if its successor was placed before the broker knew which rank had died.
        self._cluster.totals.failovers += pipeline.was_ready
        self._tear_down(pipeline, now)
        for sequence in stage.queue[0].sequences if stage.queue and not pipeline.is_bystander else ():
            request = sequence.request
            request.strikes += 1
            request.struck_at = max(request.struck_at, sequence.scheduled)
            if request.strikes >= _STRIKES_TO_FAIL:
                self.fail(request, WorkerError(f"Two workers in a row failed on this request. {self._last_loss}"))

    def _gather(self, model: Model, now: float) -> bool:
        """Say whether workers are still expected. Shards that add up to the model are used without waiting."""
        cluster, settings = self._cluster, self._cluster.settings
        if self._was_placed and now >= self._grace_until:
            return False
        workers = machines.usable(cluster.registry, model, now)
        if not self._was_placed and any(worker.held(model) for worker in workers):
            # After a power cut, workers take seconds to notice. The first one back means that the rest are near.
            self._was_placed, self._grace_until = True, now + settings.restart_grace
        holders = [worker for worker in workers if worker.held(model) and not self.pipelines]
        described = machines.describe(holders, model, cluster.taken()) if holders else []
        if held := next(partition.already_held(model, described), None):
            self._start(model, held, {worker.name: worker for worker in holders}, now)
        present = sum(worker.data is not None for worker in cluster.registry)
        cluster.has_gathered |= self._was_placed or present >= settings.min_workers
        return now < self._grace_until or not cluster.has_gathered

    def _follow(self, model: Model, proposal: Proposal, now: float) -> None:
        self._shortfall = proposal.shortfall
        is_better = proposal.is_nearer or (proposal.is_faster and now >= self._dwell_until)
        starts_afresh = not proposal.kept or (is_better and not self.requests)
        wanted = proposal.best if starts_afresh else proposal.more
        self._awaits_idle = is_better and not starts_afresh
        if proposal.kept != self._staying or not make_room(
            self._cluster, self.order.name, model, wanted, proposal, now
        ):
            self._replanner.forget()
            return
        if proposal.kept and starts_afresh and not proposal.is_nearer:
            self._dwell_until, self._dwell = now + self._dwell, 2 * self._dwell
        layouts = set(map(_layout, wanted))
        for pipeline in list(self.pipelines) if starts_afresh and wanted else ():
            if _layout(pipeline.planned) not in layouts:
                self._tear_down(pipeline, now)
        running = {_layout(pipeline.planned) for pipeline in self.pipelines}
        for replica in (replica for replica in wanted if _layout(replica) not in running):
            self._start(model, replica, proposal.workers, now)
        if wanted and self.note:
            log.warning("%s: %s", self.order.name, self.note)

    def evict(self, pipeline: Pipeline, now: float) -> None:
        requests = list(pipeline.requests)
        self._tear_down(pipeline, now)
        for request in requests:
            self._route(request)
        self._cluster.needs_review = True

    def _finish_and_leave(self, now: float) -> None:
        """Nobody can take over from a draining worker, so what has begun may finish first."""
        for pipeline in list(self.pipelines):
            pipeline.pool.is_admitting = False
            if not any(request.has_begun for request, its in self.requests.items() if its in (pipeline, None)):
                self._last_loss = "A worker was drained."
                self._tear_down(pipeline, now)

    def _go_without(self, model: Model, is_gathering: bool, now: float) -> None:
        failures = [worker.load_failure(model, now) for worker in self._cluster.registry if worker.data is not None]
        # A model that has run is sound, and whoever ran it may be back.
        is_hopeless = bool(failures) and all(failures) and not self._was_ready
        lack = describe_lack(self._cluster, self.order.name, model, self._shortfall, is_gathering, now)
        lack = lack if is_gathering else f"{self._last_loss} {lack}".lstrip()
        if not self._was_ready:  # which says more than that it is not given the room for another try
            failures += [
                w.load_failures[model].failure for w in self._cluster.registry if w.may_fail_to_load(model, now)
            ]
        self.problem = next(filter(None, failures), None) or Failure.of(CapacityError(lack))
        if is_gathering:
            self._shortage.gathering(now)
        self.has_failed = is_hopeless or self._shortage.gives_up_model(now)
        for request in list(self.requests):
            if is_hopeless or self._shortage.gives_up_request(request.arrived, now):
                self.fail(request, self.problem.error())

    def _start(self, model: Model, replica: Replica, workers: dict[str, Worker], now: float) -> None:
        cluster = self._cluster
        surroundings = PipelineContext(cluster.settings, cluster.outbox, cluster.totals)
        pipeline = Pipeline(self.order, cluster.new_id(), model, replica, workers, surroundings, now)
        if not self.pipelines:
            self._shortage.loading(now, is_first=not self._was_placed)
        self.pipelines.append(pipeline)
        cluster.pipelines[pipeline.epoch] = pipeline
        pipeline.is_spare = len(self.pipelines) > (self.order.replicas or 1)
        self.problem, self.has_failed, self._last_loss, self._was_placed = None, False, "", True
        layers = ", ".join(f"{s.start}-{s.end - 1} on {' + '.join(repr(m.name) for m in s.unit)}" for s in replica)
        log.info("placed %s: layers %s", self.order.name, layers)
        if len({(rank.worker.capabilities.engine, rank.worker.capabilities.numerics) for rank in pipeline.ranks}) > 1:
            log.warning("its workers differ in engine or version, so answers may change with the split")

    def _tear_down(self, pipeline: Pipeline, now: float) -> None:
        pipeline.abandon()
        self.requests.update(dict.fromkeys(pipeline.requests))
        self.pipelines.remove(pipeline)
        del self._cluster.pipelines[pipeline.epoch]
        self._cluster.active.pop(pipeline, None)
        self._cluster.registry.changed()
        self._grace_until = -math.inf
        for needed in self.pipelines:  # until the next check
            needed.is_spare = False
        if not self.pipelines:
            self._shortage.lost(now)


def _layout(replica: Replica) -> tuple[object, ...]:
    return tuple((stage.start, stage.end, *(machine.name for machine in stage.unit)) for stage in replica)
