"""The best single pipeline over some units, by dynamic programming.

A stage's cost depends only on its unit, its number of layers and its role, not on its place. So each unit in turn is
left out or given a role and some layers, and the state is the layers and the ends that have been given out so far.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import Machine, PlannedStage, RankGroup, Replica, Workload
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

_MIDDLE, _FIRST, _LAST, _BOTH = range(4)
# For each role, the states that it can be added to.
_BEFORE = {_MIDDLE: [0, 1, 2, 3], _FIRST: [0, 2], _LAST: [0, 1], _BOTH: [0]}
# Among equals, a unit keeps the role that it has, and otherwise the order given decides.
_MOVE_PENALTY, _ORDER_PENALTY = 1e-3, 1e-9

_Floats = NDArray[np.float64]
# By role, the cost of a unit's stage with 1, 2, ... layers, as far as its memory goes.
_Options = dict[int, _Floats]


def as_ordered(model: Model, order: ServeOptions, units: Sequence[RankGroup]) -> Replica | None:
    """With a number of stages ordered, every unit is used."""
    if order.optimize == "latency" and not order.stages:
        return _quickest(model, units)
    load = costs.BUSY if order.optimize == "throughput" else costs.MIXED
    return most_even(model, units, load, may_skip=not order.stages)


def already_held(model: Model, machines: Sequence[Machine]) -> Iterator[Replica]:
    """The replicas that need no loading, since shards that machines hold add up to them. Earlier machines go first."""
    stock: dict[tuple[int, int], deque[PlannedStage]] = {}
    holders = [(m.held, m) for m in machines if m.held and m.held.ranks == 1 and m.held.memory_bytes <= m.memory_bytes]
    for held, machine in sorted(holders, key=lambda holder: holder[0].start):
        stock.setdefault((held.start, held.end), deque()).append(PlannedStage((machine,), held.start, held.end))
    while True:
        reaching: dict[int, Replica] = {0: ()}
        for (start, end), stages in stock.items():
            if stages and start in reaching and end not in reaching:
                reaching[end] = *reaching[start], stages[0]
        if not (replica := reaching.get(model.architecture.layer_count)):
            return
        yield tuple(stock[stage.start, stage.end].popleft() for stage in replica)


def _quickest(model: Model, units: Sequence[RankGroup]) -> Replica | None:
    """For one stream, which passes through the stages one after another."""
    options = [_options(model, unit, costs.ONE_STREAM) for unit in units]
    return _solve(model, units, _with_preferences(units, options), np.add, may_skip=True)


def most_even(model: Model, units: Sequence[RankGroup], load: Workload, may_skip: bool) -> Replica | None:
    """For a full pipeline, which goes at the pace of its slowest stage. Within that pace, the work is spread evenly."""
    options = [_options(model, unit, load) for unit in units]
    found = _solve(model, units, options, np.maximum, may_skip)
    if found is None or len(found) == 1:
        return found
    pace = max(costs.stage_seconds(model, stage, load) for stage in found) * (1 + 1e-12)
    used, squares = list[RankGroup](), list[_Options]()
    for unit, own in zip(units, options, strict=True):
        if any(unit is stage.unit for stage in found):
            used.append(unit)
            squares.append({role: each[each <= pace] ** 2 for role, each in own.items() if each[0] <= pace})
    return _solve(model, used, _with_preferences(used, squares), np.add, may_skip=False)


def _options(model: Model, unit: RankGroup, load: Workload) -> _Options:
    layer, options = costs.layer_seconds(model, unit, load), {}
    for role in _BEFORE:
        ends = bool(role & _FIRST), bool(role & _LAST)
        if most := costs.most_layers(model, unit, *ends):
            options[role] = costs.fixed_seconds(model, unit, *ends, load) + layer * np.arange(1, most + 1)
    return options


def _with_preferences(units: Sequence[RankGroup], options: list[_Options]) -> list[_Options]:
    is_anything_held = any(unit[0].held for unit in units)

    def penalty(index: int, role: int) -> float:
        held = units[index][0].held
        moves = is_anything_held and (held is None or role != held.is_first + 2 * held.is_last)
        return _MOVE_PENALTY * moves + _ORDER_PENALTY * (
            len(units) - index if role == _LAST else index * (role != _MIDDLE)
        )

    return [{role: each * (1 + penalty(i, role)) for role, each in own.items()} for i, own in enumerate(options)]


def _solve(
    model: Model, units: Sequence[RankGroup], options: list[_Options], combine: Callable[..., Any], may_skip: bool
) -> Replica | None:
    layers = model.architecture.layer_count
    # Negative indices, for more layers than have been given out, reach the infinite second half of a row.
    earlier = np.arange(layers + 1) - np.arange(1, layers + 1)[:, None]
    history = [np.full((4, 2 * layers + 1), np.inf)]
    history[0][0, 0] = 0
    for own in options:
        before = history[-1]
        after = before.copy() if may_skip else np.full_like(before, np.inf)
        for role, each in own.items():
            if role == _BOTH:
                reached = np.full((1, layers + 1), np.inf)
                reached[0, layers] = combine(before[0, 0], each[-1]) if len(each) == layers else np.inf
            else:
                reached = combine(before[_BEFORE[role]].take(earlier[: len(each)], axis=1), each[:, None]).min(axis=1)
            states = [state | role for state in _BEFORE[role]]
            after[states, : layers + 1] = np.minimum(after[states, : layers + 1], reached)
        history.append(after)
    if history[-1][_BOTH, layers] == np.inf:
        return None
    return _in_order(_retrace(units, options, history, combine, may_skip, layers))


def _retrace(
    units: Sequence[RankGroup],
    options: list[_Options],
    history: list[_Floats],
    combine: Callable[..., Any],
    may_skip: bool,
    left: int,
) -> list[tuple[RankGroup, int, int]]:
    """Each unit that is used, with its role and its number of layers."""
    state, chosen = _BOTH, []
    for index in reversed(range(len(units))):
        before, cost = history[index], history[index + 1][state, left]
        if may_skip and before[state, left] == cost:
            continue
        role, count = next(
            (role, int(count))
            for role, each in options[index].items()
            if state & role == role
            for counts in [np.arange(left if role == _BOTH else 1, min(len(each), left) + 1)]
            for count in counts[combine(before[state ^ role, left - counts], each[counts - 1]) == cost]
        )
        chosen.append((units[index], role, count))
        state, left = state ^ role, left - count
    return chosen[::-1]


def _in_order(chosen: list[tuple[RankGroup, int, int]]) -> Replica:
    """Between the ends, in the order of the layers that they hold, so that the fewest weights move."""

    def place(choice: tuple[RankGroup, int, int]) -> tuple[int, float]:
        unit, role, _ = choice
        return (role == _LAST) - (role == _FIRST), unit[0].held.start if unit[0].held else np.inf

    stages, start = [], 0
    for unit, _, count in sorted(chosen, key=place):
        stages.append(PlannedStage(unit, start, start := start + count))
    return tuple(stages)
