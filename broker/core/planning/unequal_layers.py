"""Divides layers that differ in size, or that may not be cut everywhere, among groups of machines.

A stage's cost then depends on where it lies, so the order of the groups matters. With a few groups every order is
tried. With more, the plan for layers of the average size gives the order, and only the cuts are chosen here. If
nothing fits in that order, a few others are tried.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import GroupCosts
from shardctl.broker.core.planning.plan import PlannedStage, RankGroup, Replica, unused
from shardctl.broker.core.planning.shard_sizes import Workload
from shardctl.shared.models.spec import Model

_MAX_GROUPS_IN_ANY_ORDER = 6
_GROUPS_TRIED_AT_THE_ENDS = 3
# Among equals, a group keeps the layers that it holds.
_MOVE_PENALTY = 1e-3

# The cost of a group's stage, by its start and its end. It is infinite where there can be no such stage, and 0 from a
# layer to itself if the group may be left out.
_CostMatrix = NDArray[np.float64]


def quickest(model: Model, groups: Sequence[RankGroup], by_average: Replica | None) -> Replica | None:
    candidates = _candidates(model, groups, by_average)
    matrices = [_cost_matrix(model, group, costs.ONE_STREAM, may_skip=True) for group in candidates]
    return _solve(candidates, list(map(_with_preference, candidates, matrices)), np.add)


def most_even(
    model: Model, groups: Sequence[RankGroup], workload: Workload, may_skip: bool, by_average: Replica | None
) -> Replica | None:
    """First the fastest pace that the slowest stage can have, and then the least sum of squares within it."""
    candidates = _candidates(model, groups, by_average)
    if not may_skip and len(candidates) < len(groups):
        return None
    matrices = {id(group): _cost_matrix(model, group, workload, may_skip) for group in candidates}
    found = _solve(candidates, list(matrices.values()), np.maximum)
    if found is None:
        return None
    pace = max(matrices[id(stage.group)][stage.start, stage.end] for stage in found)
    used = [stage.group for stage in found]
    squares = [np.where(matrices[id(group)] <= pace, matrices[id(group)] ** 2, np.inf) for group in used]
    return _solve(used, list(map(_with_preference, used, squares)), np.add)


def _candidates(model: Model, groups: Sequence[RankGroup], by_average: Replica | None) -> list[RankGroup]:
    """Those of the plan by averages in its order, with the largest of the others before its last stage."""
    planned = by_average or ()
    spare = sorted(unused(groups, (planned,)), key=_memory, reverse=True)
    # No pipeline has more stages than layers.
    room = max(model.architecture.layer_count, _MAX_GROUPS_IN_ANY_ORDER) - len(planned)
    return [*(stage.group for stage in planned[:-1]), *spare[:room], *(stage.group for stage in planned[-1:])]


def _cost_matrix(model: Model, group: RankGroup, workload: Workload, may_skip: bool) -> _CostMatrix:
    architecture = model.architecture
    matrix = GroupCosts(model, group).seconds_of_every_stage(workload)
    matrix[list(architecture.forbidden_cuts), :] = np.inf
    if may_skip:
        np.fill_diagonal(matrix, 0)
    return matrix


def _with_preference(group: RankGroup, matrix: _CostMatrix) -> _CostMatrix:
    preferred = matrix * (1 + _MOVE_PENALTY)
    if held := group[0].held:
        preferred[held.start, held.end] = matrix[held.start, held.end]
    return preferred


def _solve(groups: Sequence[RankGroup], matrices: list[_CostMatrix], combine: np.ufunc) -> Replica | None:
    """`combine` adds a stage's cost to that of the others: it is their sum or their maximum."""
    for order in _orders(groups):
        if found := _solve_in_order([groups[at] for at in order], [matrices[at] for at in order], combine):
            return found
    return None


def _orders(groups: Sequence[RankGroup]) -> Iterator[Sequence[int]]:
    """That given, and then some with large groups at the ends, where the embedding and the head lie."""
    if groups:
        yield range(len(groups))
    if len(groups) <= _MAX_GROUPS_IN_ANY_ORDER:
        return
    largest_first = sorted(range(len(groups)), key=lambda at: -_memory(groups[at]))
    for first, last in permutations(largest_first[:_GROUPS_TRIED_AT_THE_ENDS], 2):
        middle = [at for at in largest_first if at not in (first, last)]
        yield [first, *middle, last]
        yield [first, *reversed(middle), last]


def _memory(group: RankGroup) -> int:
    return min(machine.memory_bytes for machine in group)


def _solve_in_order(groups: Sequence[RankGroup], matrices: list[_CostMatrix], combine: np.ufunc) -> Replica | None:
    """A few groups are tried in every order."""
    layers = len(matrices[0]) - 1
    may_reorder = len(groups) <= _MAX_GROUPS_IN_ANY_ORDER
    everyone = frozenset(range(len(groups)))
    # By the set of groups that have had their turn: the least cost at which they cover the layers before each.
    best = {frozenset[int](): np.where(np.arange(layers + 1) == 0, 0, np.inf)}
    for size in range(len(groups)):
        for taken in [taken for taken in best if len(taken) == size]:
            for index in sorted(everyone - taken) if may_reorder else [size]:
                reached = combine(best[taken][:, None], matrices[index]).min(axis=0)
                best[taken | {index}] = np.minimum(best.get(taken | {index}, np.inf), reached)
    if best[everyone][layers] == np.inf:
        return None

    stages: list[PlannedStage] = []
    taken, end = everyone, layers
    while taken:
        for index in sorted(taken, reverse=True):
            others = taken - {index}
            if others not in best:
                continue
            starts = np.flatnonzero(combine(best[others], matrices[index][:, end]) == best[taken][end])
            if len(starts):
                start = int(starts[-1])  # among equals, leave the group out
                if start < end:
                    stages.append(PlannedStage(groups[index], start, end))
                taken, end = others, start
                break
    return tuple(reversed(stages))
