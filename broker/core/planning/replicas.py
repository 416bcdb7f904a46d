"""Dividing groups of machines among several replicas."""

import itertools
from collections.abc import Iterator
from functools import cache

from shardctl.broker.core.planning import costs, partition
from shardctl.broker.core.planning.costs import GroupCosts
from shardctl.broker.core.planning.plan import Placement, PlannedStage, RankGroup, Replica, is_all_overflow, unused
from shardctl.broker.core.planning.rank_groups import fastest_first
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions

# Up to so many groups, every division into replicas is tried.
_EXHAUSTIVE_GROUPS = 6
# Up to so many, each further group is tried in a few of the slowest replicas.
_CAREFUL_GROUPS = 24
_REPLICAS_TRIED = 3
# For one stream's sake, a replica this much slower than the first is not worth its download.
_USELESSLY_SLOW = 10


def for_throughput(model: Model, groups: list[RankGroup], options: ServeOptions) -> Placement:
    """Each group can only improve on the plan for those that came before it, so none ever lowers the total."""
    if options.replicas and len(groups) > _EXHAUSTIVE_GROUPS:
        return more(model, fastest_first(model, groups), options, ())
    found = _best_division(model, fastest_first(model, groups[:_EXHAUSTIVE_GROUPS]), options)
    for count in range(_EXHAUSTIVE_GROUPS, min(len(groups), _CAREFUL_GROUPS)):
        found = _with_newcomer(model, unused(groups[: count + 1], found), options, found)
    if len(groups) > _CAREFUL_GROUPS:
        found += tuple(_small_replicas(model, unused(groups, found), options))
    return found


def more(model: Model, groups: list[RankGroup], options: ServeOptions, kept: Placement) -> Placement:
    """What `groups`, fastest first, can add to `kept`."""
    wanted = max((options.replicas or len(groups) + len(kept)) - len(kept), 0)
    found = list(itertools.islice(_small_replicas(model, groups, options), wanted))
    if options.optimize == "latency" and not options.replicas and found:
        slowest = _USELESSLY_SLOW / costs.stream_speed(model, kept or tuple(found))
        return tuple(replica for replica in found if costs.step_seconds(model, replica) <= slowest)
    if options.optimize == "throughput" and not options.stages:  # whoever is left over may lighten a slowest stage
        spare = unused(groups, tuple(found))
        for index, replica in enumerate(found[: len(spare)]):
            members = [stage.group for stage in replica] + spare[index :: len(found)]
            found[index] = partition.best_replica(model, options, members) or replica
    return tuple(found)


def _small_replicas(model: Model, groups: list[RankGroup], options: ServeOptions) -> Iterator[Replica]:
    """First those that are in place, and then each time the next groups that suffice."""
    held = partition.already_held(model, [group[0] for group in groups if len(group) == 1])
    in_place = tuple(itertools.takewhile(lambda replica: options.stages in (None, len(replica)), held))
    # A copy on the processor alone would fill the main memory of a machine whose GPU does the work.
    spares_overflow = options.optimize == "latency" and not options.replicas
    if spares_overflow:
        in_place = tuple(itertools.filterfalse(is_all_overflow, in_place))
    yield from in_place
    layers = model.architecture.layer_count
    members: list[RankGroup] = []  # of the replica that is being gathered
    room: dict[str, int] = {}  # in layers, by the name of each group's first machine
    for group in unused(groups, in_place):
        own = GroupCosts(model, group)
        if not options.stages and own.fits(0, layers) and not (spares_overflow and group[0].is_overflow):
            yield (PlannedStage(group, 0, layers),)
            continue
        room[group[0].name] = own.max_layers()
        if room[group[0].name]:
            members.append(group)
        if len(members) > min(options.stages or layers, layers):
            members.remove(min(members, key=lambda member: room[member[0].name]))
        may_fit = sum(room[member[0].name] for member in members) >= layers
        has_enough_stages = len(members) >= min(options.stages or 1, layers)
        if may_fit and has_enough_stages and (replica := partition.best_replica(model, options, members)):
            if spares_overflow and is_all_overflow(replica):
                continue
            members = unused(members, (replica,))
            yield replica


def _best_division(model: Model, groups: list[RankGroup], options: ServeOptions) -> Placement:
    @cache
    def replica_of(members: tuple[int, ...]) -> Replica | None:
        return partition.most_even(model, [groups[member] for member in members], costs.BUSY, may_skip=False)

    def merit(placement: Placement) -> tuple[int, float]:
        return len(placement) if options.replicas else 0, costs.total_speed(model, placement)

    @cache
    def best(members: tuple[int, ...], most: int) -> Placement:
        """The first member is either left out, or in a replica with some of the others."""
        if not members or not most:
            return ()
        first, *others = members
        choices = [best(tuple(others), most)]
        for size in range(len(members)):
            for partners in itertools.combinations(others, size):
                if replica := replica_of((first, *partners)):
                    rest = tuple(other for other in others if other not in partners)
                    choices.append((replica, *best(rest, most - 1)))
        return max(choices, key=merit)

    return best(tuple(range(len(groups))), options.replicas or len(groups))


def _with_newcomer(model: Model, spare: list[RankGroup], options: ServeOptions, placement: Placement) -> Placement:
    """The spare groups make a replica of their own, or lengthen one of the slowest, or split it."""

    def total(some: Placement) -> float:
        return costs.total_speed(model, some)

    choices = [placement]
    for old in [(), *sorted(placement, key=lambda replica: total((replica,)))[:_REPLICAS_TRIED]]:
        others = tuple(replica for replica in placement if replica is not old)
        members = fastest_first(model, [stage.group for stage in old] + spare)
        choices.append((*others, *_small_replicas(model, members, options)))
        if replica := partition.best_replica(model, options, members):
            choices.append((*others, replica))
    return max(choices, key=total)
