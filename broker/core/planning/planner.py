"""From a model, some machines and what the operator wants, to replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.planning import costs, partition, replicas
from shardctl.broker.core.planning.plan import Machine, Placement, RankGroup, Replica, is_all_overflow, unused
from shardctl.broker.core.planning.rank_groups import fastest_first, groupings
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# Weights that are in place win, unless another plan is this many times faster.
_WORTH_LOADING = 1.15
# A running placement stays, unless another is this many times faster, and by this much for each token.
_WORTH_REPLACING = 1.25
_NOTICEABLE_SECONDS = 0.002


class _Shape(NamedTuple):
    """How much a placement has of what the options ask for, the most important first."""

    ranks: int
    stages: int
    replicas: int
    spares_overflow: bool  # no replica is on processors alone that are there to help a GPU


def place(model: Model, machines: Sequence[Machine], options: ServeOptions) -> Placement:
    """`machines` are in the order in which they joined. Empty if the model does not fit.

    Without enough machines that can be ranks, it falls back to a pipeline.
    """
    ranks = options.tensor_parallel or 1
    choices = [_place(model, groups, options) for groups in groupings(model, machines, ranks)]
    placement = _best_of(model, options, choices)
    if 0 < len(placement) < (options.replicas or 0) and any(machine.held for machine in machines):
        # What is held may be spread over machines that could each be a replica.
        afresh = place(model, [dataclasses.replace(machine, held=None) for machine in machines], options)
        return afresh if afresh and is_nearer(options, afresh, placement) else placement
    if placement or ranks == 1:
        return placement
    stages = options.stages * ranks if options.stages else None
    return place(model, machines, replace(options, tensor_parallel=None, stages=stages))


def extend(model: Model, machines: Sequence[Machine], options: ServeOptions, kept: Placement) -> Placement:
    """The replicas that machines outside `kept` can add to it."""
    spare = [machine for (machine,) in unused([(machine,) for machine in machines], kept)]
    choices = [
        replicas.more(model, fastest_first(model, groups), options, kept)
        for groups in groupings(model, spare, options.tensor_parallel or 1)
    ]
    return _best_of(model, options, choices)


def is_nearer(options: ServeOptions, new: Placement, old: Placement) -> bool:
    """Whether it has more of the ranks, stages or replicas that the options ask for."""
    return _shape(options, new) > _shape(options, old)


def is_clearly_faster(model: Model, options: ServeOptions, new: Placement, old: Placement) -> bool:
    if _shape(options, new) < _shape(options, old):
        return False
    new_seconds = _seconds(model, options, new)
    return _seconds(model, options, old) > max(_WORTH_REPLACING * new_seconds, new_seconds + _NOTICEABLE_SECONDS)


def _best_of(model: Model, options: ServeOptions, choices: list[Placement]) -> Placement:
    def merit(placement: Placement) -> tuple[_Shape, float]:
        return _shape(options, placement), -_seconds(model, options, placement)

    return max(filter(None, choices), key=merit, default=())


def _shape(options: ServeOptions, placement: Placement) -> _Shape:
    ranks, stages = max((len(replica[0].group), len(replica)) for replica in placement)
    return _Shape(
        ranks=ranks,
        stages=stages if options.stages else 0,
        replicas=min(len(placement), options.replicas or 0),
        spares_overflow=options.optimize != "latency" or not any(map(is_all_overflow, placement)),
    )


def _seconds(model: Model, options: ServeOptions, placement: Placement) -> float:
    """What is being minimised. Given a number of stages, the one thing left to choose is how evenly they are filled."""
    if options.optimize == "throughput":
        return costs.BUSY.rows / costs.total_speed(model, placement)
    if options.stages:
        return min(costs.slowest_stage_seconds(model, replica, costs.MIXED) for replica in placement)
    return 1 / costs.stream_speed(model, placement)


def _place(model: Model, groups: list[RankGroup], options: ServeOptions) -> Placement:
    if options.optimize == "throughput" and not options.stages:
        found = replicas.for_throughput(model, groups, options)
        if len(found) >= (options.replicas or 1):
            return found
    groups = fastest_first(model, groups)
    first = _first_replica(model, groups, options)
    if first is None:
        return ()
    found = first, *replicas.more(model, unused(groups, (first,)), options, kept=(first,))
    if len(found) < (options.replicas or 0):  # smaller replicas may make up the number
        return max(found, replicas.more(model, groups, options, kept=()), key=len)
    return found


def _first_replica(model: Model, groups: list[RankGroup], options: ServeOptions) -> Replica | None:
    """`groups` are fastest first."""

    def seconds(replica: Replica) -> float:
        return _seconds(model, options, (replica,))

    best_on = partial(partition.best_replica, model, options)
    in_place = next(partition.already_held(model, [group[0] for group in groups if len(group) == 1]), None)
    if not options.stages:
        on_holders = best_on([group for group in groups if group[0].held])
        return _first_unless_much_slower([in_place, on_holders], best_on(groups), seconds)
    holders_first = sorted(groups, key=lambda group: group[0].held is None)
    largest_first = sorted(groups, key=lambda group: -min(machine.memory_bytes for machine in group))
    for count in range(min(options.stages, len(groups), model.architecture.layer_count), 0, -1):
        on_holders = best_on(holders_first[:count])
        found = [on_holders, best_on(groups[:count]), best_on(largest_first[:count])]
        if best := min(filter(None, found), key=seconds, default=None):
            as_it_is = in_place if in_place and len(in_place) == count else None
            return _first_unless_much_slower([as_it_is, on_holders], best, seconds)
    return None


def _first_unless_much_slower(
    preferred: list[Replica | None], best: Replica | None, seconds: Callable[[Replica], float]
) -> Replica | None:
    if best is None:
        return None
    return next((each for each in preferred if each and seconds(each) <= _WORTH_LOADING * seconds(best)), best)
