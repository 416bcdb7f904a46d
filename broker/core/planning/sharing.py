"""Making room for a model by moving others."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.planning import planner
from shardctl.broker.core.planning.plan import Machine, Placement
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class Tenant(NamedTuple):
    """A model that shares the cluster with others."""

    options: ServeOptions
    model: Model
    machines: Sequence[Machine]  # those that can run it, with all their memory
    placement: Placement = ()


def memory_of(model: Model, placement: Placement) -> Counter[str]:
    """By the name of each machine."""
    stages = (stage for replica in placement for stage in replica)
    shards = (shard for stage in stages for shard in zip(stage.group, stage.specs(model), strict=True))
    return Counter({machine.name: spec.memory_bytes for machine, spec in shards})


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
            in_use = memory_of(other.model, kept)
            left = [_without(machine, taken[machine.name]) for machine in other.machines if machine.name not in in_use]
            moved = planner.place(other.model, left, replace(other.options, replicas=lacking))
            if len(moved) < lacking:
                return ()
            taken += memory_of(other.model, moved)
    return wanted


def _without(machine: Machine, taken: int) -> Machine:
    return dataclasses.replace(machine, memory_bytes=max(machine.memory_bytes - taken, 0))
