"""Asks the planner, away from the routing loop, whenever its answer for one model may have changed."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement.snapshot import ClusterSnapshot
from shardctl.broker.core.planning import explain, planner
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.planning.plan import Placement
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import ShardctlError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# How often a model is planned again while the same workers are present: speeds drift, and failures expire.
_PLACED_INTERVAL_SECONDS = 30.0
_UNPLACED_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class Proposal:
    """The planner's answer for one model. The cluster may have changed by the time that it arrives."""

    kept: list[Pipeline]  # the model's pipelines when it was planned, except for draining ones
    workers: dict[str, Worker]  # those that it was planned for, by name
    others: list[Pipeline]  # the other models' pipelines as they were
    version: int  # of the worker registry, likewise
    best: Plan  # the one to choose when starting afresh
    additions: Placement = ()  # replicas that can be added to `kept`
    is_nearer: bool = False  # `best` is nearer to the options than `kept` with `additions`, or has more context
    is_faster: bool = False  # `best` is clearly faster than those
    shortfall: str = ""  # why `best` is empty, to follow the model's name in a sentence
    giving_way: Collection[str] = ()  # the models that may have to move or fall back for `best`
    displaced: frozenset[str] = frozenset()  # the on-demand models that must become idle for it


class Replanner:
    """The planning jobs of one model. It runs one at a time, and holds the proposal until that is taken."""

    def __init__(self, options: ServeOptions, model: Model, cluster: ClusterState) -> None:
        self._options = options
        self._model = model
        self._cluster = cluster
        self._is_planning = False
        self._proposal: Proposal | None = None
        self._proposed_at = -math.inf
        self._planned_version: int | None = None  # of the worker registry, when the last job was started

    @property
    def is_up_to_date(self) -> bool:
        """Whether the last proposal has been taken, and nothing has happened since that could change it."""
        if self._is_planning or self._proposal:
            return False
        return self._planned_version == self._cluster.registry.version

    def take_proposal(self, now: float) -> Proposal | None:
        proposal = self._proposal
        if proposal:
            self._proposal = None
            self._proposed_at = now
        return proposal

    def invalidate(self) -> None:
        self._planned_version = None

    def replan_if_due(self, kept: list[Pipeline], now: float) -> None:
        interval = _PLACED_INTERVAL_SECONDS if kept else _UNPLACED_INTERVAL_SECONDS
        if self._is_planning or (self.is_up_to_date and now - self._proposed_at < interval):
            return
        self._is_planning = True
        self._planned_version = self._cluster.registry.version
        self._cluster.outbox.run(self._make_job(kept, now))

    def _make_job(self, kept: list[Pipeline], now: float) -> Job[Proposal]:
        """The job runs on another thread, so all that it needs of the cluster is read here."""
        options = self._options
        model = kept[0].model if kept else self._model
        snapshot = ClusterSnapshot(self._cluster, options, model, now, may_evict=not kept)
        current = tuple(pipeline.planned_on(snapshot.machines) for pipeline in kept)
        others = self._cluster.pipelines_besides(options.id)
        # More than `kept`: a draining pipeline keeps its other workers until it has handed over.
        own = [pipeline for pipeline in self._cluster.pipelines.values() if pipeline.model_name == options.id]
        busy = {rank.worker.name for pipeline in own for rank in pipeline.ranks}
        free = [machine for machine in snapshot.trusted if machine.name not in busy]
        empty = Proposal(kept, snapshot.workers, others, self._cluster.registry.version, best=Plan(model))

        def plan_from_scratch() -> Proposal:
            displaced = snapshot.choose_displaced(may_wait=not own)
            left = snapshot.without(displaced)
            best, giving_way = left.first_plan()
            if best.placement:
                return replace(empty, best=best, giving_way=giving_way, displaced=displaced)
            return replace(empty, best=best, shortfall=explain.shortfall(model, list(left.machines.values()), options))

        def plan_improvement() -> Proposal:
            best = snapshot.improved_plan()
            additions = planner.extend(model, free, options, current)
            if not best.placement:
                return replace(empty, additions=additions)
            extended = current + additions
            has_more_context = best.model.kv_tokens > model.kv_tokens
            is_nearer = planner.is_nearer(options, best.placement, extended) or (
                has_more_context and not planner.is_nearer(options, extended, best.placement)
            )
            is_faster = planner.is_clearly_faster(model, options, best.placement, extended)
            return replace(empty, best=best, additions=additions, is_nearer=is_nearer, is_faster=is_faster)

        def failed(error: ShardctlError) -> None:
            self._on_proposal(replace(empty, shortfall=f"cannot be planned: {error}"))

        return Job(plan_improvement if kept else plan_from_scratch, done=self._on_proposal, failed=failed)

    def _on_proposal(self, proposal: Proposal) -> None:
        self._is_planning = False
        self._proposal = proposal
        self._cluster.request_review()
