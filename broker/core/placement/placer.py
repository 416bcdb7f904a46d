"""When a model's weights move: its first placement, following the planner's proposals, and going without."""

import logging
import math
from collections.abc import Mapping

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.placement.capacity_wait import describe_shortage
from shardctl.broker.core.placement.eviction import make_room
from shardctl.broker.core.placement.lifecycle import DeploymentState, Lifecycle
from shardctl.broker.core.placement.replanner import Proposal, Replanner
from shardctl.broker.core.placement.replica_set import ReplicaSet
from shardctl.broker.core.planning import notes, partition
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.planning.plan import Replica
from shardctl.broker.core.serving.routing import RequestRouter
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.errors import CapacityError, ContextLengthError, Failure
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

log = logging.getLogger(__name__)

# After a move for speed alone, the next must wait this long, and each later one twice as long.
_FIRST_COOLDOWN_SECONDS = 60.0


class Placer:
    """The policy that keeps one model's pipelines in line with the workers that are present."""

    def __init__(
        self,
        *,
        options: ServeOptions,
        model: Model,
        cluster: ClusterState,
        lifecycle: Lifecycle,
        replicas: ReplicaSet,
        router: RequestRouter,
        grace_until: float | None,
    ) -> None:
        """With `grace_until`, it adopts the shards that workers hold, and awaits those workers until then."""
        self._options = options
        self._model = model
        self._cluster = cluster
        self._lifecycle = lifecycle
        self._replicas = replicas
        self._router = router
        self._replanner = Replanner(options, model, cluster)
        self._adopts_shards = grace_until is not None
        self._grace_until = -math.inf if grace_until is None else grace_until
        self._postponed: Proposal | None = None  # it waits for on-demand models to finish their requests
        self._shortfall = ""  # why the last proposal had no placement
        self._replans_when_idle = False  # a better placement was passed over so as not to interrupt requests
        self._cooldown_seconds = _FIRST_COOLDOWN_SECONDS
        self._cooldown_until = -math.inf
        self._context_changed_at = -math.inf

    @property
    def note(self) -> str | None:
        if not self._postponed:
            return None
        return f"It waits for its turn after {', '.join(sorted(self._postponed.displaced))}."

    def is_unsettled(self, now: float) -> bool:
        """Whether the placement may change in a moment."""
        return not self._replicas.pipelines or self._is_in_grace(now) or not self._replanner.is_up_to_date

    def update(self, now: float, is_memory_claimed: bool) -> None:
        """Act on the planner's last proposal, and ask for another if need be.

        `is_memory_claimed` says that some model, perhaps this one, is about to need the memory that it has lost.
        """
        if self._lifecycle.state is DeploymentState.IDLE:
            self._note_missing_workers(now)
            return
        turns = self._cluster.turns
        if not self._replicas.pipelines:
            turns.join(self._options.id, is_recovering=self._lifecycle.claims_memory(now))
        self._place(now, is_memory_claimed)
        if self._replicas.pipelines:
            turns.leave(self._options.id)

    def _place(self, now: float, is_memory_claimed: bool) -> None:
        replanner = self._replanner
        replicas = self._replicas
        proposal = replanner.take_proposal(now) or self._postponed
        self._postponed = None
        if is_memory_claimed and not replicas.pipelines and not self._lifecycle.claims_memory(now):
            replanner.invalidate()
            self._drop_claim()
            if self._lifecycle.problem:
                self._wait_for_capacity(self._cluster.awaits_min_workers, now)
            return
        if proposal:
            self._follow(proposal, now)
        self._fail_long_requests(now)
        if self._replans_when_idle and self._is_idle:
            self._replans_when_idle = False
            replanner.invalidate()
        if not replicas.pipelines and self._is_a_holder_attaching(now):
            return  # a moment's wait costs less than moving its weights

        expects_workers = self._gather_workers(now)
        if expects_workers:
            self._drop_claim()
        else:
            replanner.replan_if_due(replicas.staying, now)
        if not replicas.pipelines and self._postponed:
            self._lifecycle.capacity_wait.restart(now)
            self._lifecycle.transition(self._lifecycle.unplaced_state, "On-demand models will give way to it.", now)
        elif not replicas.pipelines and (expects_workers or replanner.is_up_to_date):
            self._wait_for_capacity(expects_workers, now)
        elif self._shortfall and replanner.is_up_to_date and not replicas.staying:
            replicas.finish_draining(now)

    def _drop_claim(self) -> None:
        self._postponed = None
        self._cluster.turns.claim(self._options.id, frozenset(), self._cluster.registry.version)

    def _note_missing_workers(self, now: float) -> None:
        """An idle model has a problem while a request could not even be planned."""
        cluster = self._cluster
        self._count_workers()
        is_stranded = cluster.awaits_min_workers or not machines.usable(cluster.registry, self._model, now)
        problem = self._find_problem(cluster.awaits_min_workers, now) if is_stranded else None
        self._lifecycle.transition(DeploymentState.IDLE, "", now, problem)

    @property
    def _is_idle(self) -> bool:
        return not (self._router.routes or any(pipeline.is_training for pipeline in self._replicas.pipelines))

    def _is_in_grace(self, now: float) -> bool:
        return now < self._grace_until and not self._replicas.has_stopped_any

    def _is_a_holder_attaching(self, now: float) -> bool:
        return any(worker.is_attaching(now) and worker.held_shard(self._model) for worker in self._cluster.registry)

    def _gather_workers(self, now: float) -> bool:
        """Return whether more workers are expected: those from before a restart, or those of --min-workers."""
        cluster = self._cluster
        if self._lifecycle.has_been_placed and not self._is_in_grace(now):
            return False
        if self._adopts_shards and not self._replicas.pipelines:
            self._adopt_held_shards(now)
        self._count_workers()
        return self._is_in_grace(now) or cluster.awaits_min_workers

    def _count_workers(self) -> None:
        cluster = self._cluster
        attached = [worker for worker in cluster.registry if worker.data is not None]
        if self._lifecycle.has_been_placed or len(attached) >= cluster.settings.min_workers:
            cluster.stop_awaiting_min_workers()

    def _adopt_held_shards(self, now: float) -> None:
        """Use the shards that workers hold already, as soon as they add up to the model."""
        cluster = self._cluster
        model = self._model
        holders = [worker for worker in machines.usable(cluster.registry, model, now) if worker.held_shard(model)]
        if not holders:
            return
        if not self._lifecycle.has_been_placed:
            # After a power cut, workers take seconds to notice. The first one back means that the rest are near.
            self._grace_until = now + cluster.settings.restart_grace
            reason = f"Worker {holders[0].name!r} still holds a shard."
            self._lifecycle.transition(DeploymentState.ADOPTING, reason, now, self._lifecycle.problem)
        described = machines.describe(holders, model, memory_taken(cluster.pipelines.values()))
        for held_model in dict.fromkeys(machine.held.model for machine in described if machine.held):
            alike = [machine for machine in described if machine.held and machine.held.model == held_model]
            if replica := next(partition.already_held(held_model, alike), None):
                self._start(held_model, replica, {worker.name: worker for worker in holders}, now)
                return

    def _follow(self, proposal: Proposal, now: float) -> None:
        """Add replicas at any time, but replace those that work only while no request runs, or one is stranded."""
        self._shortfall = proposal.shortfall
        is_better = proposal.is_nearer or (proposal.is_faster and now >= self._cooldown_until)
        starts_afresh = not proposal.kept or (is_better and self._may_interrupt(proposal.best.model))
        self._replans_when_idle = is_better and not starts_afresh
        wanted = proposal.best if starts_afresh else Plan(proposal.kept[0].model, proposal.additions)

        is_stale = proposal.kept != self._replicas.staying
        self._cluster.turns.claim(self._options.id, proposal.displaced, proposal.version)
        if not is_stale and proposal.displaced and not self._may_displace(proposal.displaced):
            self._postponed = proposal
            return
        if is_stale or not make_room(self._cluster, self._options.id, wanted, proposal, now):
            self._replanner.invalidate()
            return
        if proposal.kept and starts_afresh and not proposal.is_nearer:
            self._cooldown_until = now + self._cooldown_seconds
            self._cooldown_seconds *= 2
        if not wanted.placement:
            return
        if starts_afresh:
            self._stop_all_but(wanted, now)
        running = {_layout(pipeline.planned) for pipeline in self._replicas.pipelines}
        for replica in wanted.placement:
            if _layout(replica) not in running:
                self._start(wanted.model, replica, proposal.workers, now)
        if note := notes.join(self._replicas.note, notes.about(wanted.model)):
            log.warning("%s: %s", self._options.id, note)

    def _may_displace(self, displaced: frozenset[str]) -> bool:
        cluster = self._cluster
        placed = [demand for demand in cluster.demands() if demand.options.id in displaced and demand.pipelines]
        are_idle = all(demand.may_give_way and not demand.is_busy for demand in placed)
        return are_idle and cluster.turns.may_displace(self._options.id, displaced, cluster.registry.version)

    def _may_interrupt(self, better: Model) -> bool:
        """Whether no request runs, or one that is past the present context could go on with the better model's."""
        stranded = self._router.too_long_for((self._replicas.model or better).context)
        return self._is_idle or any(request.fits(better.context) for request in stranded)

    def _start(self, model: Model, replica: Replica, workers: Mapping[str, Worker], now: float) -> None:
        if model != self._replicas.model:
            self._context_changed_at = now
        self._replicas.start(model, replica, workers, now)

    def _stop_all_but(self, wanted: Plan, now: float) -> None:
        layouts = set(map(_layout, wanted.placement))
        for pipeline in list(self._replicas.pipelines):
            if pipeline.model != wanted.model or _layout(pipeline.planned) not in layouts:
                reason = "A worker is draining." if pipeline.is_draining else "The planner found a better placement."
                self._replicas.stop(pipeline, reason, now)

    def _fail_long_requests(self, now: float) -> None:
        """Those that a fallback has left past the context. An answer under way first waits for memory to come back."""
        model = self._replicas.model
        if not model or not self._replicas.pipelines or model.context == self._model.context:
            return
        has_waited = now - self._context_changed_at > self._cluster.settings.capacity_wait
        for request in self._router.too_long_for(model.context):
            if has_waited or not request.has_begun:
                message = f"The request has {len(request.tokens):,} tokens. {notes.fallback(model)}"
                self._router.fail(request, ContextLengthError(message))

    def _wait_for_capacity(self, expects_workers: bool, now: float) -> None:
        """Record why the model has no pipeline, and fail the requests that have waited too long."""
        lifecycle = self._lifecycle
        capacity_wait = lifecycle.capacity_wait
        if expects_workers:
            capacity_wait.extend_for_model(now)
        problem = self._find_problem(expects_workers, now)
        is_unloadable = self._is_unloadable(now)

        if is_unloadable or capacity_wait.is_over_for_model(now):
            state = DeploymentState.FAILED
        elif lifecycle.state is DeploymentState.ADOPTING and self._is_in_grace(now):
            state = DeploymentState.ADOPTING
        else:
            state = lifecycle.unplaced_state
        lifecycle.transition(state, problem.message, now, problem)

        for request in list(self._router.routes):
            if is_unloadable or capacity_wait.is_over_for_request(request.arrived_at, now):
                self._router.fail(request, problem.error())

    def _is_unloadable(self, now: float) -> bool:
        """Whether every worker has just failed to load it. One that has run is sound, and its workers may be back."""
        if self._lifecycle.has_been_ready:
            return False
        attached = [worker for worker in self._cluster.registry if worker.data is not None]
        return bool(attached) and all(worker.blocking_load_failure(self._model, now) for worker in attached)

    def _find_problem(self, expects_workers: bool, now: float) -> Failure:
        """A worker's failure to load the model, if there is one, since that is the cause of the shortage."""
        model = self._model
        for worker in self._cluster.registry:
            if worker.data is not None and (failure := worker.blocking_load_failure(model, now)):
                return failure
        if not self._lifecycle.has_been_ready:
            for worker in self._cluster.registry:
                if failure := worker.recent_load_failure(model, now):
                    return failure
        message = describe_shortage(self._cluster, self._options.id, model, self._shortfall, expects_workers, now)
        if self._replicas.last_loss and not expects_workers:
            message = f"{self._replicas.last_loss} {message}"
        return Failure.of(CapacityError(message))


def _layout(replica: Replica) -> tuple[object, ...]:
    """Which layers are on which workers, whatever their speeds."""
    return tuple((stage.start, stage.end, *(machine.name for machine in stage.group)) for stage in replica)
