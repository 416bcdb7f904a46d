"""Divides layers that are all alike among groups of machines, by dynamic programming.

A stage's cost then depends only on its group, its number of layers and its role, not on its place. So each group in
turn is left out or given a role and some layers, and the state is the layers and the ends that have been given out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import GroupCosts
from shardctl.broker.core.planning.plan import PlannedStage, RankGroup, Replica
from shardctl.broker.core.planning.shard_sizes import Workload
from shardctl.shared.models.spec import Model

# A role is a set of the model's two ends, as bits.
_MIDDLE, _FIRST, _LAST, _BOTH = 0b00, 0b01, 0b10, 0b11
# By whether a stage is the first, and whether it is the last.
_ROLES = {(False, False): _MIDDLE, (True, False): _FIRST, (False, True): _LAST, (True, True): _BOTH}
# For each role, the sets of ends that it can be added to.
_BEFORE = {role: [ends for ends in _ROLES.values() if not ends & role] for role in _ROLES.values()}
# Among equals, a group keeps the role that it has, and otherwise the order given decides.
_MOVE_PENALTY = 1e-3
_ORDER_PENALTY = 1e-9

_Floats = NDArray[np.float64]
# By role, the cost of a group's stage with 1, 2, ... layers, as far as its memory goes.
_CostTable = dict[int, _Floats]


class _Choice(NamedTuple):
    group: RankGroup
    role: int
    layers: int


def quickest(model: Model, groups: Sequence[RankGroup]) -> Replica | None:
    tables = [_cost_table(model, group, costs.ONE_STREAM) for group in groups]
    return _solve(model, groups, _with_preferences(groups, tables), np.add, may_skip=True)


def most_even(model: Model, groups: Sequence[RankGroup], workload: Workload, may_skip: bool) -> Replica | None:
    """First the fastest pace that the slowest stage can have, and then the least sum of squares within it."""
    tables = {id(group): _cost_table(model, group, workload) for group in groups}
    found = _solve(model, groups, list(tables.values()), np.maximum, may_skip)
    if found is None or len(found) == 1:
        return found
    pace = 0.0
    for stage in found:
        role = _ROLES[stage is found[0], stage is found[-1]]
        pace = max(pace, tables[id(stage.group)][role][stage.end - stage.start - 1] * (1 + 1e-12))
    used = [group for group in groups if any(group is stage.group for stage in found)]
    squares = [
        {role: seconds[seconds <= pace] ** 2 for role, seconds in tables[id(group)].items() if seconds[0] <= pace}
        for group in used
    ]
    return _solve(model, used, _with_preferences(used, squares), np.add, may_skip=False)


def _cost_table(model: Model, group: RankGroup, workload: Workload) -> _CostTable:
    own = GroupCosts(model, group)
    layer = own.layer_seconds(workload)
    table = {}
    for (is_first, is_last), role in _ROLES.items():
        if most := own.max_layers(is_first, is_last):
            table[role] = own.fixed_seconds(is_first, is_last, workload) + layer * np.arange(1, most + 1)
    return table


def _with_preferences(groups: Sequence[RankGroup], tables: list[_CostTable]) -> list[_CostTable]:
    is_anything_held = any(group[0].held for group in groups)

    def penalty(index: int, role: int) -> float:
        held = groups[index][0].held
        keeps_role = held is not None and role == _ROLES[held.is_first, held.is_last]
        for_moving = _MOVE_PENALTY if is_anything_held and not keeps_role else 0.0
        places_from_its_end = {_MIDDLE: 0, _FIRST: index, _BOTH: index, _LAST: len(groups) - index}[role]
        return for_moving + _ORDER_PENALTY * places_from_its_end

    return [
        {role: seconds * (1 + penalty(index, role)) for role, seconds in table.items()}
        for index, table in enumerate(tables)
    ]


def _solve(
    model: Model, groups: Sequence[RankGroup], tables: list[_CostTable], combine: np.ufunc, may_skip: bool
) -> Replica | None:
    """`combine` adds a stage's cost to that of the others: it is their sum or their maximum."""
    layers = model.architecture.layer_count
    # Negative indices, for more layers than have been given out, reach the infinite second half of a row.
    earlier = np.arange(layers + 1) - np.arange(1, layers + 1)[:, None]
    # After each group: the least cost, by the ends and the number of layers that have been given out.
    history = [np.full((len(_ROLES), 2 * layers + 1), np.inf)]
    history[0][_MIDDLE, 0] = 0
    for table in tables:
        before = history[-1]
        after = before.copy() if may_skip else np.full_like(before, np.inf)
        for role, seconds in table.items():
            if role == _BOTH:
                reached = np.full((1, layers + 1), np.inf)
                if len(seconds) == layers:
                    reached[0, layers] = combine(before[_MIDDLE, 0], seconds[-1])
            else:
                without_this_stage = before[_BEFORE[role]].take(earlier[: len(seconds)], axis=1)
                reached = combine(without_this_stage, seconds[:, None]).min(axis=1)
            states = [ends | role for ends in _BEFORE[role]]
            after[states, : layers + 1] = np.minimum(after[states, : layers + 1], reached)
        history.append(after)
    if history[-1][_BOTH, layers] == np.inf:
        return None
    return _in_order(_retrace(groups, tables, history, combine, may_skip, layers))


def _retrace(
    groups: Sequence[RankGroup],
    tables: list[_CostTable],
    history: list[_Floats],
    combine: np.ufunc,
    may_skip: bool,
    layers: int,
) -> list[_Choice]:
    """Go back through the groups, and find for each the choice that gave the cost."""
    ends = _BOTH
    choices = []
    for index in reversed(range(len(groups))):
        before, cost = history[index], history[index + 1][ends, layers]
        if may_skip and before[ends, layers] == cost:
            continue
        for role, seconds in tables[index].items():
            if ends & role != role:
                continue
            counts = np.arange(layers if role == _BOTH else 1, min(len(seconds), layers) + 1)
            matching = counts[combine(before[ends ^ role, layers - counts], seconds[counts - 1]) == cost]
            if len(matching):
                choices.append(_Choice(groups[index], role, int(matching[0])))
                ends ^= role
                layers -= int(matching[0])
                break
    return choices[::-1]


def _in_order(choices: list[_Choice]) -> Replica:
    """Between the ends, in the order of the layers that they hold, so that the fewest weights move."""

    def place(choice: _Choice) -> tuple[int, float]:
        held = choice.group[0].held
        return {_FIRST: 0, _LAST: 2}.get(choice.role, 1), held.start if held else np.inf

    stages = []
    start = 0
    for choice in sorted(choices, key=place):
        stages.append(PlannedStage(choice.group, start, start + choice.layers))
        start += choice.layers
    return tuple(stages)
