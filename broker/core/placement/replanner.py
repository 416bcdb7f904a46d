"""Asks the planner, away from the routing loop, whenever its answer for one model may have changed."""

import math
from dataclasses import dataclass, replace

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement.snapshot import ClusterSnapshot
from shardctl.broker.core.planning import explain, planner
from shardctl.broker.core.planning.costs import Placement
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.registry import Worker
from shardctl.shared.errors import ShardctlError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# With the registry unchanged, speeds drift and failures are forgiven.
_DRIFT_SECONDS, _UNPLACED_SECONDS = 30.0, 1.0


@dataclass(frozen=True)
class Proposal:
    """`best` starts afresh, and `more` adds to the pipelines in `kept`.

    `displacing` has the other models' pipelines as they were, if `best` counts on moving some that are not spare.
    """

    kept: list[Pipeline]
    workers: dict[str, Worker]
    best: Placement = ()
    more: Placement = ()
    is_nearer: bool = False
    is_faster: bool = False
    shortfall: str = ""
    displacing: list[Pipeline] | None = None


class Replanner:
    def __init__(self, order: ServeOptions, cluster: Cluster) -> None:
        self._order = order
        self._cluster = cluster
        self._is_thinking = False
        self._proposal: Proposal | None = None
        self._advised_at, self._asked_about = -math.inf, -1

    @property
    def is_up_to_date(self) -> bool:
        return not self._is_thinking and self._proposal is None and self._asked_about == self._cluster.registry.version

    def take(self, now: float) -> Proposal | None:
        proposal, self._proposal = self._proposal, None
        if proposal:
            self._advised_at = now
        return proposal

    def forget(self) -> None:
        self._asked_about = -1

    def consult(self, model: Model, kept: list[Pipeline], now: float) -> None:
        patience = _DRIFT_SECONDS if kept else _UNPLACED_SECONDS
        if self._is_thinking or (self.is_up_to_date and now - self._advised_at < patience):
            return
        order, cluster = self._order, self._cluster
        self._is_thinking, self._asked_about = True, cluster.registry.version
        snapshot = ClusterSnapshot(cluster, order, model, now, may_evict=not kept)
        current = tuple(pipeline.planned_on(snapshot.machines) for pipeline in kept)
        # A draining pipeline keeps its other workers until it has handed over.
        busy = {rank.worker.name for p in cluster.pipelines.values() if p.name == order.name for rank in p.ranks}
        free = [machine for machine in snapshot.trusted if machine.name not in busy]
        nothing, others = Proposal(kept, snapshot.workers), cluster.pipelines_besides(order.name)

        def from_scratch() -> Proposal:
            best, displaces = snapshot.first_placement()
            shortfall = "" if best else explain.shortfall(model, list(snapshot.machines.values()), order)
            return replace(nothing, best=best, shortfall=shortfall, displacing=others if displaces else None)

        def improvement() -> Proposal:
            best, more = planner.place(model, snapshot.trusted, order), planner.extend(model, free, order, current)
            is_nearer = bool(best) and planner.is_nearer(order, best, current + more)
            is_faster = bool(best) and planner.is_clearly_faster(model, order, best, current + more)
            return replace(nothing, best=best, more=more, is_nearer=is_nearer, is_faster=is_faster)

        def failed(error: ShardctlError) -> None:
            self._thought(replace(nothing, shortfall=f"cannot be planned: {error}"))

        cluster.outbox.jobs.append(Job(improvement if kept else from_scratch, self._thought, failed))

    def _thought(self, proposal: Proposal) -> None:
        self._is_thinking, self._proposal, self._cluster.needs_review = False, proposal, True
