"""Asks the planner, away from the routing loop, whenever its answer for one model may have changed."""

import math
from dataclasses import dataclass
from functools import partial

from shardctl.broker.core import machines
from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.pipeline import Pipeline
from shardctl.broker.core.planning import planner, reasons
from shardctl.broker.core.planning.costs import Machine, Placement
from shardctl.broker.core.roster import Worker
from shardctl.shared.errors import ShardctlError
from shardctl.shared.model import Model
from shardctl.shared.options import ModelOrder

# With the roster unchanged, speeds drift and failures are forgiven.
_DRIFT_SECONDS, _UNPLACED_SECONDS = 30.0, 1.0


@dataclass(frozen=True)
class Advice:
    """`best` starts afresh, and `more` adds to the pipelines in `kept`."""

    kept: list[Pipeline]
    workers: dict[str, Worker]
    best: Placement = ()
    more: Placement = ()
    is_nearer: bool = False
    is_faster: bool = False
    shortfall: str = ""


class Adviser:
    def __init__(self, order: ModelOrder, cluster: Cluster) -> None:
        self._order = order
        self._cluster = cluster
        self._is_thinking = False
        self._advice: Advice | None = None
        self._asked_at, self._asked_about = -math.inf, -1

    @property
    def is_up_to_date(self) -> bool:
        return not self._is_thinking and self._advice is None and self._asked_about == self._cluster.roster.version

    def take(self) -> Advice | None:
        advice, self._advice = self._advice, None
        return advice

    def forget(self) -> None:
        self._asked_about = -1

    def usable(self, model: Model, now: float) -> list[Worker]:
        return [worker for worker in self._cluster.roster if not machines.why_unusable(worker, model, now)]

    def describe(self, model: Model, workers: list[Worker], may_evict: bool) -> list[Machine]:
        """With `may_evict`, the replicas that other models can spare count as free memory."""
        taken = self._cluster.taken(lambda p: p.name != self._order.name and not (may_evict and p.is_spare))
        return machines.describe(workers, model, taken)

    def consult(self, model: Model, kept: list[Pipeline], now: float) -> None:
        patience = _DRIFT_SECONDS if kept else _UNPLACED_SECONDS
        if self._is_thinking or (self.is_up_to_date and now - self._asked_at < patience):
            return
        self._is_thinking, self._asked_at, self._asked_about = True, now, self._cluster.roster.version
        usable = self.usable(model, now)
        present = self.describe(model, usable, may_evict=not kept)
        by_name = {machine.name: machine for machine in present}
        # Workers whose engines have just failed are used only if there is no other way.
        trusted = [by_name[worker.name] for worker in usable if now >= worker.shunned_until]
        current = tuple(pipeline.planned_on(by_name) for pipeline in kept)
        asked = partial(Advice, kept, {worker.name: worker for worker in usable})

        def think() -> Advice:
            order = self._order
            best = planner.place(model, trusted, order)
            if not current:
                best = best or (planner.place(model, present, order) if len(trusted) < len(present) else ())
                return asked(best, shortfall="" if best else reasons.shortfall(model, present, order))
            more = planner.extend(model, trusted, order, current)
            is_nearer = bool(best) and planner.is_nearer(order, best, current + more)
            return asked(
                best, more, is_nearer, bool(best) and planner.is_clearly_faster(model, order, best, current + more)
            )

        def failed(error: ShardctlError) -> None:
            self._thought(asked(shortfall=f"cannot be planned: {error}"))

        self._cluster.outbox.jobs.append(Job(think, self._thought, failed))

    def _thought(self, advice: Advice) -> None:
        self._is_thinking, self._advice, self._cluster.needs_review = False, advice, True
