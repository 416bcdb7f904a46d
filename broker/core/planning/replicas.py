"""Dividing units among several replicas."""

import itertools
from collections.abc import Iterator
from functools import cache, partial

from shardctl.broker.core.planning import costs, partition
from shardctl.broker.core.planning.costs import Placement, PlannedStage, RankGroup, Replica
from shardctl.broker.core.planning.rank_groups import fastest_first, unused
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# Up to so many units, every division is tried; and up to so many, a newcomer is tried in a few of the replicas.
_EXHAUSTIVE_UNITS, _CAREFUL_UNITS, _REPLICAS_TRIED = 6, 24, 3
# For one stream's sake, a replica this much slower than the first is not worth its download.
_USELESSLY_SLOW = 10


def for_throughput(model: Model, units: list[RankGroup], order: ServeOptions) -> Placement:
    """Each unit can only improve on the plan for those that came before it, so none ever lowers the total."""
    if order.replicas and len(units) > _EXHAUSTIVE_UNITS:
        return more(model, fastest_first(model, units), order, ())
    found = _best_division(model, fastest_first(model, units[:_EXHAUSTIVE_UNITS]), order)
    for count in range(_EXHAUSTIVE_UNITS, min(len(units), _CAREFUL_UNITS)):
        found = _with_newcomer(model, unused(units[: count + 1], found), order, found)
    if len(units) > _CAREFUL_UNITS:
        found += tuple(_small_replicas(model, unused(units, found), order))
    return found


def more(model: Model, units: list[RankGroup], order: ServeOptions, kept: Placement) -> Placement:
    """What `units`, fastest first, can add to `kept`."""
    wanted = max((order.replicas or len(units) + len(kept)) - len(kept), 0)
    found = list(itertools.islice(_small_replicas(model, units, order), wanted))
    if order.optimize == "latency" and not order.replicas and found:
        slowest = _USELESSLY_SLOW / costs.stream_speed(model, kept or tuple(found))
        return tuple(replica for replica in found if costs.step_seconds(model, replica) <= slowest)
    if order.optimize == "throughput" and not order.stages:  # whoever is left over may lighten a slowest stage
        spare = unused(units, tuple(found))
        for index, replica in enumerate(found[: len(spare)]):
            team = [stage.unit for stage in replica] + spare[index :: len(found)]
            found[index] = partition.as_ordered(model, order, team) or replica
    return tuple(found)


def _small_replicas(model: Model, units: list[RankGroup], order: ServeOptions) -> Iterator[Replica]:
    """First those that are in place, and then each time the next units that suffice."""
    held = partition.already_held(model, [unit[0] for unit in units if len(unit) == 1])
    in_place = tuple(itertools.takewhile(lambda replica: order.stages in (None, len(replica)), held))
    yield from in_place
    layers, team, room = model.architecture.layer_count, list[RankGroup](), dict[str, int]()
    chain = partial(partition.as_ordered, model, order)
    for unit in unused(units, in_place):
        if not order.stages and costs.most_layers(model, unit, True, True) == layers:
            yield (PlannedStage(unit, 0, layers),)
            continue
        room[unit[0].name] = costs.most_layers(model, unit, False, False)
        team += [unit] * bool(room[unit[0].name])
        if len(team) > min(order.stages or layers, layers):
            team.remove(min(team, key=lambda member: room[member[0].name]))
        may_fit = sum(room[member[0].name] for member in team) >= layers
        if may_fit and len(team) >= min(order.stages or 1, layers) and (replica := chain(team)):
            team = unused(team, (replica,))
            yield replica


def _best_division(model: Model, units: list[RankGroup], order: ServeOptions) -> Placement:
    @cache
    def chain(members: tuple[int, ...]) -> Replica | None:
        return partition.most_even(model, [units[member] for member in members], costs.BUSY, may_skip=False)

    def merit(placement: Placement) -> tuple[int, float]:
        return len(placement) if order.replicas else 0, costs.total_speed(model, placement)

    @cache
    def best(members: tuple[int, ...], most: int) -> Placement:
        """The first member is either left out, or in a replica with some of the others."""
        if not members or not most:
            return ()
        first, *others = members
        choices = [best(tuple(others), most)]
        for mates in (mates for size in range(len(members)) for mates in itertools.combinations(others, size)):
            if replica := chain((first, *mates)):
                choices.append((replica, *best(tuple(other for other in others if other not in mates), most - 1)))
        return max(choices, key=merit)

    return best(tuple(range(len(units))), order.replicas or len(units))


def _with_newcomer(model: Model, spare: list[RankGroup], order: ServeOptions, placement: Placement) -> Placement:
    """The spare units make a replica of their own, or lengthen one of the slowest, or split it."""

    def total(some: Placement) -> float:
        return costs.total_speed(model, some)

    choices = [placement]
    for old in [(), *sorted(placement, key=lambda replica: total((replica,)))[:_REPLICAS_TRIED]]:
        others = tuple(replica for replica in placement if replica is not old)
        team = fastest_first(model, [stage.unit for stage in old] + spare)
        choices.append((*others, *_small_replicas(model, team, order)))
        if replica := partition.as_ordered(model, order, team):
            choices.append((*others, replica))
    return max(choices, key=total)
