"""Making room for a model, by shortening the contexts of others or by moving them."""

import dataclasses
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.planning import contexts, planner
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.planning.plan import Machine, Placement
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class Tenant(NamedTuple):
    """A model that shares the cluster with others."""

    options: ServeOptions
    model: Model
    machines: Sequence[Machine]  # those that can run it, with all their memory
    placement: Placement = ()  # without the replicas that it can spare
    needed_tokens: int = 0  # the context that its answers under way need

    def shortened(self, context: int = 0) -> Model:
        """Its model, fallen back as near to that context as it can."""
        possible = contexts.sufficient(self.model, self.needed_tokens)
        wanted = next((model for model in possible if model.context <= context), possible[-1])
        return wanted if wanted.kv_tokens < self.model.kv_tokens else self.model


def memory_of(model: Model, placement: Placement) -> Counter[str]:
    """By the name of each machine."""
    stages = (stage for replica in placement for stage in replica)
    shards = (shard for stage in stages for shard in zip(stage.group, stage.specs(model), strict=True))
    return Counter({machine.name: spec.memory_bytes for machine, spec in shards})


def squeeze(newcomer: Tenant, others: Sequence[Tenant]) -> Placement:
    """A placement in the memory that is left if the others stay where they are, and fall back to its context."""
    taken = Counter[str]()
    for other in others:
        taken += memory_of(other.shortened(newcomer.model.context), other.placement)
    return planner.place(newcomer.model, memory_left(newcomer.machines, taken), newcomer.options)


def displace(newcomer: Tenant, others: Sequence[Tenant]) -> Placement:
    """One replica that may stand where others do, but only if each of those that lose their place can find another."""
    wanted = planner.place(newcomer.model, newcomer.machines, replace(newcomer.options, replicas=1))
    taken = memory_of(newcomer.model, wanted)
    with_all = sum((memory_of(other.model, other.placement) for other in others), taken)
    crowded = {m.name for m in newcomer.machines if m.name in taken and with_all[m.name] > m.memory_bytes}
    staying = [
        tuple(replica for replica in other.placement if crowded.isdisjoint(memory_of(other.model, (replica,))))
        for other in others
    ]
    taken = sum((memory_of(other.model, kept) for other, kept in zip(others, staying, strict=True)), taken)
    for other, kept in zip(others, staying, strict=True):
        if (lacking := min(other.options.replicas or 1, len(other.placement)) - len(kept)) > 0:
            model = other.model if kept else other.shortened(newcomer.model.context)
            left = memory_left(other.machines, taken, besides=memory_of(other.model, kept))
            moved = planner.place(model, left, replace(other.options, replicas=lacking))
            if len(moved) < lacking:
                return ()
            taken += memory_of(model, moved)
    return wanted


def count_fitting(waiting: Sequence[Tenant], others: Sequence[Tenant], options: ServeOptions, plan: Plan) -> int:
    """How many of the waiting models fit, with their shortest contexts, beside the others and the plan of one more."""
    needed = plan.placement[: options.replicas or 1]
    taken = sum((memory_of(other.model, other.placement) for other in others), memory_of(plan.model, needed))
    count = 0
    for tenant in waiting:
        model = tenant.shortened()
        if placement := planner.place(model, memory_left(tenant.machines, taken), replace(tenant.options, replicas=1)):
            taken += memory_of(model, placement)
            count += 1
    return count


def memory_left(machines: Sequence[Machine], taken: Counter[str], besides: Container[str] = ()) -> list[Machine]:
    return [
        dataclasses.replace(machine, memory_bytes=max(machine.memory_bytes - taken[machine.name], 0))
        for machine in machines
        if machine.name not in besides
    ]
