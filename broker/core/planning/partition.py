"""The best single pipeline over some groups of machines."""

from collections import deque
from collections.abc import Iterator, Sequence

from shardctl.broker.core.planning import costs, equal_layers, unequal_layers
from shardctl.broker.core.planning.costs import GroupCosts
from shardctl.broker.core.planning.plan import Machine, PlannedStage, RankGroup, Replica
from shardctl.broker.core.planning.shard_sizes import Workload
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


def best_replica(model: Model, options: ServeOptions, groups: Sequence[RankGroup]) -> Replica | None:
    """By the objective of `options`. If they ask for a number of stages, every group is used."""
    if options.optimize == "latency" and not options.stages:
        return quickest(model, groups)
    workload = costs.BUSY if options.optimize == "throughput" else costs.MIXED
    return most_even(model, groups, workload, may_skip=not options.stages)


def quickest(model: Model, groups: Sequence[RankGroup]) -> Replica | None:
    """For one stream, which passes through the stages one after another."""
    by_average = equal_layers.quickest(model, groups)
    if _are_layers_interchangeable(model, groups):
        return by_average
    return unequal_layers.quickest(model, groups, by_average)


def most_even(model: Model, groups: Sequence[RankGroup], workload: Workload, may_skip: bool) -> Replica | None:
    """For a full pipeline, which goes at the pace of its slowest stage. Within that pace, the work is spread evenly."""
    by_average = equal_layers.most_even(model, groups, workload, may_skip)
    if _are_layers_interchangeable(model, groups):
        return by_average
    return unequal_layers.most_even(model, groups, workload, may_skip, by_average)


def already_held(model: Model, machines: Sequence[Machine]) -> Iterator[Replica]:
    """The replicas that need no loading, since shards that machines hold add up to them. Earlier machines go first."""
    stages = [
        PlannedStage((machine,), held.start, held.end)
        for machine in machines
        if (held := machine.held) and held.ranks == 1
        if machine.shard(model, held.start, held.end).memory_bytes <= machine.memory_bytes
    ]
    by_layers: dict[tuple[int, int], deque[PlannedStage]] = {}
    for stage in sorted(stages, key=lambda stage: stage.start):
        by_layers.setdefault((stage.start, stage.end), deque()).append(stage)
    while True:
        reaching: dict[int, Replica] = {0: ()}  # stages that cover all layers before this one
        for (start, end), waiting in by_layers.items():
            if waiting and start in reaching and end not in reaching:
                reaching[end] = *reaching[start], waiting[0]
        replica = reaching.get(model.architecture.layer_count)
        if not replica:
            return
        yield tuple(by_layers[stage.start, stage.end].popleft() for stage in replica)


def _are_layers_interchangeable(model: Model, groups: Sequence[RankGroup]) -> bool:
    """Whether a stage's cost depends only on how many layers it has, and it may begin at any."""
    if model.architecture.forbidden_cuts:
        return False
    return all(GroupCosts(model, group).are_layers_equal for group in groups[:1])
