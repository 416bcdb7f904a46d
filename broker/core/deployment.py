"""One served model: its requests, and the pipeline that runs them, replaced whenever workers come or go."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from shardctl.broker.core import planner
from shardctl.broker.core.library import Reader
from shardctl.broker.core.outbox import Outbox
from shardctl.broker.core.pipeline import Pipeline, Stage
from shardctl.broker.core.planner import Candidate, Plan
from shardctl.broker.core.pool import Pool
from shardctl.broker.core.requests import Request
from shardctl.broker.core.roster import Roster, Worker
from shardctl.broker.core.settings import Settings
from shardctl.broker.core.shortage import Shortage
from shardctl.shared.config import FAMILIES
from shardctl.shared.errors import CapacityError, Failure, ShardctlError, WorkerError
from shardctl.shared.model import Model
from shardctl.shared.options import ModelOrder
from shardctl.shared.status import Totals

log = logging.getLogger(__name__)

_STRIKES_TO_FAIL = 2


@dataclass(frozen=True)
class Cluster:
    """What every deployment shares."""

    roster: Roster
    settings: Settings
    outbox: Outbox
    totals: Totals
    new_id: Callable[[], str]


class Deployment:
    def __init__(self, order: ModelOrder, cluster: Cluster, now: float, is_remembered: bool) -> None:
        self.order = order
        self.model: Model | None = None
        self.reader: Reader | None = None
        self.pipeline: Pipeline | None = None
        self.requests: dict[Request, None] = {}  # oldest first
        # Why there is no pipeline, and whether waiting for that to pass has been given up.
        self.problem: Failure | None = None
        self.has_failed = False
        self.open_failure: Failure | None = None
        self._cluster = cluster
        self._was_placed = self._was_ready = False
        self._shortage = Shortage(cluster.settings.capacity_wait, now)
        self._last_loss = ""
        self._grace_until = now + is_remembered * cluster.settings.restart_grace

    def add(self, request: Request) -> None:
        self.requests[request] = None
        if self.pipeline:
            self.pipeline.pool.add(request)

    def remove(self, request: Request) -> None:
        del self.requests[request]
        if self.pipeline:
            self.pipeline.pool.remove(request, keep_prefix=False)

    def fail(self, request: Request, error: ShardctlError) -> None:
        if request in self.requests:
            self.remove(request)
            request.stream.fail(error)

    def review(self, now: float) -> None:
        """Bring the pipeline in line with the workers that are present."""
        model = self.model
        if model is None or self.open_failure:
            self.pipeline = None
            return
        if self.pipeline:
            self._check_stages(self.pipeline, now)
        if self.pipeline:
            self._reconsider(model, self.pipeline, now)
        if not self.pipeline:
            self._place(model, now)

    def _check_stages(self, pipeline: Pipeline, now: float) -> None:
        reports = [stage.worker.report(pipeline.epoch) for stage in pipeline.stages]
        pipeline.is_ready = all(report and report.state == "ready" for report in reports)
        if pipeline.is_ready:
            self._was_ready = True
            self._shortage.ready()
        for stage, report in zip(pipeline.stages, reports, strict=True):
            if stage.is_lost:
                self._fail_over(stage, now)
                return
            if report and report.failure:
                log.warning("worker %r cannot load its shard: %s", stage.worker.name, report.failure.message)
                stage.worker.failed_to_load(stage.spec.model, report.failure, now)
                self._tear_down(now)
                return

    def _fail_over(self, stage: Stage, now: float) -> None:
        self._last_loss = f"Worker {stage.worker.name!r} {stage.worker.trouble}."
        log.warning("%s Recovering requests %s", self._last_loss, [request.stream.id for request in self.requests])
        self._cluster.totals.failovers += 1
        self._tear_down(now)
        for sequence in stage.queue[0].sequences if stage.queue else ():
            request = sequence.request
            request.strikes += 1
            request.struck_at = max(request.struck_at, sequence.scheduled)
            if request.strikes >= _STRIKES_TO_FAIL:
                self.fail(request, WorkerError(f"Two workers in a row failed on this request. {self._last_loss}"))

    def _tear_down(self, now: float) -> None:
        if self.pipeline:
            self.pipeline.abandon()
        self.pipeline = None
        self._shortage.lost(now)

    def _reconsider(self, model: Model, pipeline: Pipeline, now: float) -> None:
        is_draining = any(stage.worker.is_draining for stage in pipeline.stages)
        could_grow = not self.requests and len(pipeline.stages) < self._wanted_stages
        if not is_draining and not could_grow:
            return
        plan = self._plan(model, now)
        if plan and (is_draining or len(plan) > len(pipeline.stages)):
            self._tear_down(now)
            self._start(plan, now)
        elif is_draining:  # nobody can take over, so what has begun may finish first
            pipeline.pool.is_admitting = False
            if not any(request.has_begun for request in self.requests):
                self._last_loss = "A worker was drained."
                self._tear_down(now)

    def _place(self, model: Model, now: float) -> None:
        if any(worker.is_attaching(now) and worker.held(model) for worker in self._cluster.roster):
            return  # a moment's wait costs less than moving its weights
        settings, workers = self._cluster.settings, self._usable(model, now)
        present = [worker for worker in self._cluster.roster if worker.data is not None]
        if not self._was_placed and any(worker.held(model) for worker in workers):
            # After a power cut, workers take seconds to notice. The first one back means that the rest are near.
            self._was_placed, self._grace_until = True, now + settings.restart_grace
        plan = None if self._was_placed and now >= self._grace_until else self._held_plan(model, workers)
        is_gathering = now < self._grace_until or (not self._was_placed and len(present) < settings.min_workers)
        if plan or (not is_gathering and (plan := self._plan(model, now))):
            self._start(plan, now)
            return

        failures = [worker.load_failure(model, now) for worker in present]
        # A model that has run is sound, and whoever ran it may be back.
        is_hopeless = bool(failures) and all(failures) and not self._was_ready
        self.problem = next(filter(None, failures), None) or Failure.of(self._shortfall(model, workers, is_gathering))
        if is_gathering:
            self._shortage.gathering(now)
        self.has_failed = is_hopeless or self._shortage.gives_up_model(now)
        for request in list(self.requests):
            if is_hopeless or self._shortage.gives_up_request(request.arrived, now):
                self.fail(request, self.problem.error())

    def _shortfall(self, model: Model, workers: list[Worker], is_gathering: bool) -> CapacityError:
        name = self.order.name
        if is_gathering:
            joined = f"{len(workers)} of {max(self._cluster.settings.min_workers, len(workers))} have joined"
            return CapacityError(f"{name} is waiting for workers: {joined}. Start one with `shardctl worker`.")
        if workers:
            shortfall = f"{name} {planner.explain_shortfall(model, _candidates(model, workers))}"
        else:
            family = model.architecture.family
            engine = "cpu" if family in FAMILIES else "mlx"
            remedy = f" --engine {engine}" if not all(w.supports(model) for w in self._cluster.roster) else ""
            kind = f"{family} in {model.dtype}"
            shortfall = f"No worker is there to run {name} ({kind}). Start one with `shardctl worker{remedy}`."
        return CapacityError(f"{self._last_loss} {shortfall}".lstrip())

    def _start(self, plan: Plan, now: float) -> None:
        cluster = self._cluster
        workers = {worker.name: worker for worker in cluster.roster}
        pool = Pool(next(iter(plan.values())).model.kv_tokens, cluster.totals)
        for request in self.requests:
            pool.add(request)
        shards = {workers[name]: spec for name, spec in plan.items()}
        self.pipeline = Pipeline(cluster.new_id(), shards, pool, cluster.settings, cluster.outbox, now)
        self.problem, self.has_failed, self._last_loss = None, False, ""
        self._shortage.loading(now, is_first=not self._was_placed)
        self._grace_until, self._was_placed = 0.0, True
        layers = ", ".join(f"{spec.start}-{spec.end - 1} on {name!r}" for name, spec in plan.items())
        log.info("placed %s: layers %s", self.order.name, layers)
        if len({(worker.capabilities.engine, worker.capabilities.numerics) for worker in shards}) > 1:
            log.warning("its workers differ in arithmetic, so answers may change with the split; upgrade them alike")

    @property
    def _wanted_stages(self) -> int:
        return self.order.stages or self._cluster.settings.min_workers

    def _usable(self, model: Model, now: float) -> list[Worker]:
        attached = (worker for worker in self._cluster.roster if worker.data is not None and not worker.is_draining)
        return [worker for worker in attached if worker.supports(model) and not worker.load_failure(model, now)]

    def _held_plan(self, model: Model, workers: list[Worker]) -> Plan | None:
        return planner.already_held(model, _candidates(model, workers))

    def _plan(self, model: Model, now: float) -> Plan | None:
        """Workers whose engines have just failed are used only if there is no other way."""
        usable = self._usable(model, now)
        trusted = [worker for worker in usable if now >= worker.shunned_until]
        plans = (planner.place(model, _candidates(model, team), self._wanted_stages) for team in (trusted, usable))
        return next(filter(None, plans), None)


def _candidates(model: Model, workers: list[Worker]) -> tuple[Candidate, ...]:
    return tuple(Candidate(worker.name, worker.capabilities.memory_bytes, worker.held(model)) for worker in workers)
