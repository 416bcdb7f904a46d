"""What the cluster has to offer one model, written down so that the planner can work from it on another thread."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self

from shardctl.broker.core.cluster import ClusterState, Demand, memory_taken
from shardctl.broker.core.placement import machines
from shardctl.broker.core.planning import contexts, displacing, draft_host, sharing
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.planning.plan import Machine, Placement
from shardctl.broker.core.planning.sharing import Tenant
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class ClusterSnapshot:
    """The workers that can run one model, with the memory that other models leave them, at one moment.

    With `may_evict`, the replicas that other models can spare count as free memory.
    """

    def __init__(
        self,
        cluster: ClusterState,
        options: ServeOptions,
        model: Model,
        now: float,
        may_evict: bool,
        draft: Model | None = None,
    ) -> None:
        usable = machines.usable(cluster.registry, model, now)
        trusted = [worker for worker in usable if worker.is_trusted(model, now)]
        others = cluster.pipelines_besides(options.id)
        taken = memory_taken(others)
        if may_evict:
            needed = memory_taken(other for other in others if not other.is_spare)
            for worker in usable:
                if not worker.recent_load_failure(model, now):
                    taken[worker] = needed[worker]

        self.workers = {worker.name: worker for worker in usable}
        self.machines = {machine.name: machine for machine in machines.describe(usable, model, taken)}
        self.trusted = [self.machines[worker.name] for worker in trusted]  # those that have not failed of late
        self._options = options
        self._model = model
        demands = {demand.options.id: demand for demand in cluster.demands()}
        own = demands.pop(options.id, None)
        self._needed_tokens = own.needed_tokens if own else 0
        self._draft = draft = draft or (own.draft if own else None)
        self.draft_hosts = (
            machines.describe(machines.usable(cluster.registry, draft, now), draft, taken) if draft else []
        )
        # The other models count only if they may have to make room, or if this one's context may keep them out.
        tenants = [_tenant(cluster, demand, now) for demand in demands.values()] if may_evict or model.contexts else []
        self._placed = [tenant for tenant in tenants if tenant.placement]
        self._waiting = [tenant for tenant in tenants if not tenant.placement]
        self._empty_machines = machines.describe(trusted, model, {}) if self._placed else []

        # Those that are claimed already stay so, or none might ever become idle.
        claimed = cluster.turns.claimed_by(options.id)
        guests = [demand for demand in demands.values() if may_evict and demand.may_give_way]
        guests.sort(key=lambda each: (each.is_busy, each.is_busy and each.options.id not in claimed, each.last_used_at))
        self._idle = [guest.options.id for guest in guests if not guest.is_busy]
        self._busy = [guest.options.id for guest in guests if guest.is_busy]
        self._freed = {guest.options.id: _needed_memory(guest) for guest in guests}

    def choose_displaced(self, may_wait: bool = True) -> frozenset[str]:
        """The on-demand models that must give way to it. Only with `may_wait` are busy ones among them."""

        def plan_without(names: Collection[str]) -> Plan:
            plan, _ = self.without(names).first_plan()
            return plan

        return displacing.choose(self._options, self._idle, self._busy if may_wait else [], plan_without)

    def without(self, names: Collection[str]) -> Self:
        """The same cluster, once those on-demand models have given way."""
        freed = sum((self._freed[name] for name in names), Counter[str]())

        def grown(machine: Machine) -> Machine:
            return dataclasses.replace(machine, memory_bytes=machine.memory_bytes + freed[machine.name])

        left = copy.copy(self)
        left.machines = {name: grown(machine) for name, machine in self.machines.items()}
        left.trusted = [left.machines[machine.name] for machine in self.trusted]
        left.draft_hosts = list(map(grown, self.draft_hosts))
        left._placed = [tenant for tenant in self._placed if tenant.options.id not in names]
        return left

    def improved_plan(self) -> Plan:
        """The best for a model that runs already."""
        return self._on(self.trusted, contexts.sufficient(self._model, self._needed_tokens))

    def first_plan(self) -> tuple[Plan, set[str]]:
        """Return a plan from scratch, and the names of the models that may have to give way to it.

        The answers under way keep the context that they need, unless the model cannot be placed so.
        """
        choices = contexts.choices(self._model, self._needed_tokens)
        for count in range(len(contexts.sufficient(self._model, self._needed_tokens)), len(choices) + 1):
            plan, giving_way = self._first_plan(choices[:count])
            if plan.placement:
                break
        return plan, giving_way

    def _first_plan(self, models: Sequence[Model]) -> tuple[Plan, set[str]]:
        """Workers that have failed of late are used only if need be, and other models are moved only after that."""
        plan = self._on(self.trusted, models)
        if not plan.placement and len(self.trusted) < len(self.machines):
            plan = self._on(list(self.machines.values()), models)
        if any(other.options.on_demand for other in self._placed):
            return plan, set()  # those are not moved under their requests, but give way afterwards
        if shrinkable := {other.options.id for other in self._placed if other.shortened() != other.model}:
            squeezed = self._among_others(sharing.squeeze, models)
            if contexts.is_cramped(self._options, plan, squeezed):
                return squeezed, shrinkable
        if plan.placement or not self._placed:
            return plan, set()
        return self._among_others(sharing.displace, models), {other.options.id for other in self._placed}

    def _on(self, machines: Sequence[Machine], models: Sequence[Model]) -> Plan:
        room_for_others = partial(sharing.count_fitting, self._waiting, self._placed, self._options)
        return draft_host.plan_beside(self._draft, self.draft_hosts, models, machines, self._options, room_for_others)

    def _among_others(self, make_room: Callable[[Tenant, list[Tenant]], Placement], models: Sequence[Model]) -> Plan:
        def place(model: Model) -> Placement:
            return make_room(Tenant(self._options, model, self._empty_machines), self._placed)

        return contexts.longest(models, self._options, place)


def _needed_memory(demand: Demand) -> Counter[str]:
    """By the name of each worker, without what it can spare."""
    taken = memory_taken(pipeline for pipeline in demand.pipelines if not pipeline.is_spare)
    return Counter({worker.name: size for worker, size in taken.items()})


def _tenant(cluster: ClusterState, demand: Demand, now: float) -> Tenant:
    model = demand.model
    empty_machines = machines.describe(machines.usable(cluster.registry, model, now), model, {})
    placement = tuple(pipeline.planned for pipeline in demand.pipelines if not pipeline.is_spare)
    served = model if placement else model.at_full_context
    return Tenant(demand.options, served, empty_machines, placement, demand.needed_tokens)
