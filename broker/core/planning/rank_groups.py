"""Which machines are ranks of one stage."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median_high

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import GroupCosts
from shardctl.broker.core.planning.plan import Machine, RankGroup
from shardctl.shared.models.spec import Model

# Up to so many machines of one engine, every grouping is tried.
_EXHAUSTIVE_MACHINES = 6


def groupings(model: Model, machines: Sequence[Machine], ranks: int) -> list[list[RankGroup]]:
    """The ways of putting machines into groups that are worth planning with."""
    if ranks == 1:
        return [[(machine,) for machine in machines]]
    by_engine: dict[str, list[Machine]] = {}
    for machine in sorted(machines, key=lambda machine: machine.engine):
        can_slice = machine.slicing and machine.slicing.allows(model.architecture, ranks)
        if can_slice and GroupCosts(model, (machine,) * ranks).max_layers():
            by_engine.setdefault(machine.engine, []).append(machine)
    ways_by_engine = []
    for able in by_engine.values():
        by_speed = [group[0] for group in fastest_first(model, [(machine,) * ranks for machine in able])]
        is_few = len(by_speed) <= _EXHAUSTIVE_MACHINES
        ways_by_engine.append(list(_every(by_speed, ranks)) if is_few else _likely(by_speed, ranks))
    return [
        [_in_calling_order(group) for groups in ways for group in groups] for ways in itertools.product(*ways_by_engine)
    ]


def fastest_first(model: Model, groups: Sequence[RankGroup]) -> list[RankGroup]:
    return sorted(groups, key=lambda group: (GroupCosts(model, group).layer_seconds(costs.ONE_STREAM), group[0].name))


def _every(machines: list[Machine], ranks: int) -> Iterator[list[RankGroup]]:
    if len(machines) < ranks:
        yield []
        return
    first, *others = machines
    for partners in itertools.combinations(others, ranks - 1):
        for rest in _every([other for other in others if other not in partners], ranks):
            yield [(first, *partners), *rest]
    if len(machines) % ranks:
        yield from _every(others, ranks)


def _likely(by_speed: list[Machine], ranks: int) -> list[list[RankGroup]]:
    """A group is as slow as its slowest rank and as small as its smallest, so like goes with like."""
    usual = median_high(machine.memory_bytes for machine in by_speed)
    large_half_first = sorted(by_speed, key=lambda machine: machine.memory_bytes < usual)
    by_memory = sorted(by_speed, key=lambda machine: -machine.memory_bytes)
    rankings = dict.fromkeys(map(tuple, (by_speed, large_half_first, by_memory)))
    return [[each[end - ranks : end] for end in range(ranks, len(each) + 1, ranks)] for each in rankings]


def _in_calling_order(group: RankGroup) -> RankGroup:
    """Each rank calls those before it."""
    return tuple(sorted(group, key=lambda machine: (machine.is_private, machine.name)))
