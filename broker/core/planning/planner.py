"""From a model, some machines and what the operator wants, to replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from shardctl.broker.core.planning import costs, partition, replicas
from shardctl.broker.core.planning.costs import Machine, Placement, RankGroup, Replica
from shardctl.broker.core.planning.rank_groups import fastest_first, groupings, unused
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# Weights that are in place win unless moving them gains this much; and a running placement, unless it gains more.
_WORTH_LOADING, _WORTH_REPLACING = 1.15, 1.25
_NOTICEABLE_SECONDS = 0.002


def place(model: Model, machines: Sequence[Machine], order: ServeOptions) -> Placement:
    """`machines` are in the order in which they joined. Empty if the model does not fit.

    Without enough machines that can be ranks, it falls back to a pipeline.
    """
    ranks = order.tensor_parallel or 1
    placement = _best_of(model, order, [_place(model, units, order) for units in groupings(model, machines, ranks)])
    if 0 < len(placement) < (order.replicas or 0) and any(machine.held for machine in machines):
        # What is held may be spread over machines that could each be a replica.
        afresh = place(model, [dataclasses.replace(machine, held=None) for machine in machines], order)
        return afresh if afresh and is_nearer(order, afresh, placement) else placement
    if placement or ranks == 1:
        return placement
    return place(model, machines, replace(order, tensor_parallel=None, stages=order.stages and order.stages * ranks))


def extend(model: Model, machines: Sequence[Machine], order: ServeOptions, kept: Placement) -> Placement:
    """The replicas that machines outside `kept` can add to it."""
    spare = [machine for (machine,) in unused([(machine,) for machine in machines], kept)]
    choices = groupings(model, spare, order.tensor_parallel or 1)
    return _best_of(model, order, [replicas.more(model, fastest_first(model, units), order, kept) for units in choices])


def is_nearer(order: ServeOptions, new: Placement, old: Placement) -> bool:
    """Whether it has more of the ranks, stages or replicas that were ordered."""
    return _shape(order, new) > _shape(order, old)


def is_clearly_faster(model: Model, order: ServeOptions, new: Placement, old: Placement) -> bool:
    if _shape(order, new) < _shape(order, old):
        return False
    new_seconds, old_seconds = (_seconds(model, order, placement) for placement in (new, old))
    return old_seconds > max(_WORTH_REPLACING * new_seconds, new_seconds + _NOTICEABLE_SECONDS)


def _best_of(model: Model, order: ServeOptions, choices: list[Placement]) -> Placement:
    return max(filter(None, choices), key=lambda each: (_shape(order, each), -_seconds(model, order, each)), default=())


def _shape(order: ServeOptions, placement: Placement) -> tuple[int, int, int]:
    ranks, stages = max((len(replica[0].unit), len(replica)) for replica in placement)
    return ranks, stages if order.stages else 0, min(len(placement), order.replicas or 0)


def _seconds(model: Model, order: ServeOptions, placement: Placement) -> float:
    """What is being minimised. Given a number of stages, the one thing left to choose is how evenly they are filled."""
    if order.optimize == "throughput":
        return costs.BUSY.rows / costs.total_speed(model, placement)
    if order.stages:
        return min(max(costs.stage_seconds(model, stage, costs.MIXED) for stage in replica) for replica in placement)
    return 1 / costs.stream_speed(model, placement)


def _place(model: Model, units: list[RankGroup], order: ServeOptions) -> Placement:
    if order.optimize == "throughput" and not order.stages:
        found = replicas.for_throughput(model, units, order)
        if len(found) >= (order.replicas or 1):
            return found
    units = fastest_first(model, units)
    first = _first_replica(model, units, order)
    if first is None:
        return ()
    found = first, *replicas.more(model, unused(units, (first,)), order, (first,))
    if len(found) < (order.replicas or 0):  # smaller replicas may make up the number
        return max(found, replicas.more(model, units, order, ()), key=len)
    return found


def _first_replica(model: Model, units: list[RankGroup], order: ServeOptions) -> Replica | None:
    def seconds(replica: Replica) -> float:
        return _seconds(model, order, (replica,))

    chain = partial(partition.as_ordered, model, order)
    held = next(partition.already_held(model, [unit[0] for unit in units if len(unit) == 1]), None)
    if not order.stages:
        return _unless_much_slower([held, chain([unit for unit in units if unit[0].held])], chain(units), seconds)
    holders_first = sorted(units, key=lambda unit: unit[0].held is None)
    largest_first = sorted(units, key=lambda unit: -min(machine.memory_bytes for machine in unit))
    for count in range(min(order.stages, len(units), model.architecture.layer_count), 0, -1):
        teams = [chain(ranking[:count]) for ranking in (holders_first, units, largest_first)]
        if best := min(filter(None, teams), key=seconds, default=None):
            return _unless_much_slower([held if held and len(held) == count else None, teams[0]], best, seconds)
    return None


def _unless_much_slower(
    preferred: list[Replica | None], best: Replica | None, seconds: Callable[[Replica], float]
) -> Replica | None:
    return best and next((each for each in preferred if each and seconds(each) <= _WORTH_LOADING * seconds(best)), best)
