"""From a model, some machines and what the operator wants, to replicas."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from msgspec.structs import replace

from shardctl.broker.core.planning import chains, costs
from shardctl.broker.core.planning.costs import Machine, Placement, Replica, Stage, Unit
from shardctl.shared.config import FAMILIES
from shardctl.shared.model import Model
from shardctl.shared.options import ModelOrder
from shardctl.shared.slices import most_ranks

# Up to so many units, every way of dividing them into replicas is tried.
_EXHAUSTIVE_UNITS = 6
# Weights that are in place win unless moving them gains this much; and a running placement, unless it gains more.
_WORTH_LOADING, _WORTH_REPLACING = 1.15, 1.25
_NOTICEABLE_SECONDS = 0.002
# For one stream's sake, a replica this much slower than the first is not worth its download.
_USELESSLY_SLOW = 10
# Between a step of streams and a chunk of a prompt, which skips the head.
_MIXED = costs.BUSY._replace(sampled=costs.BUSY.sampled / 2)


def place(model: Model, machines: Sequence[Machine], order: ModelOrder) -> Placement:
    """Empty if the model does not fit. Without enough machines that can be ranks, it falls back to a pipeline."""
    ranks = order.tensor_parallel or 1
    placement = _place(model, _units(model, machines, ranks), order)
    if placement or ranks == 1:
        return placement
    return place(model, machines, replace(order, tensor_parallel=None, stages=order.stages and order.stages * ranks))


def extend(model: Model, machines: Sequence[Machine], order: ModelOrder, kept: Placement) -> Placement:
    """The replicas that machines outside `kept` can add to it."""
    return _more_replicas(model, _unused(_units(model, machines, order.tensor_parallel or 1), kept), order, kept)


def already_held(model: Model, machines: Sequence[Machine]) -> Replica | None:
    """The replica that needs no loading, if the shards that machines hold add up to one."""
    reaching: dict[int, Replica] = {0: ()}
    holders = [(m.held, m) for m in machines if m.held and m.held.ranks == 1 and m.held.memory_bytes <= m.memory_bytes]
    for held, machine in sorted(holders, key=lambda holder: holder[0].start):
        if held.start in reaching:
            reaching.setdefault(held.end, (*reaching[held.start], Stage((machine,), held.start, held.end)))
    return reaching.get(model.architecture.layers)


def is_nearer(order: ModelOrder, new: Placement, old: Placement) -> bool:
    """Whether it has more of the ranks, stages or replicas that were ordered."""
    return _shape(order, new) > _shape(order, old)


def is_clearly_faster(model: Model, order: ModelOrder, new: Placement, old: Placement) -> bool:
    if _shape(order, new) < _shape(order, old):
        return False
    new_seconds, old_seconds = (_seconds(model, order, placement) for placement in (new, old))
    return old_seconds > max(_WORTH_REPLACING * new_seconds, new_seconds + _NOTICEABLE_SECONDS)


def _shape(order: ModelOrder, placement: Placement) -> tuple[int, int, int]:
    ranks, stages = max((len(replica[0].unit), len(replica)) for replica in placement)
    return ranks, stages if order.stages else 0, min(len(placement), order.replicas or 0)


def _seconds(model: Model, order: ModelOrder, placement: Placement) -> float:
    """What is being minimised. Given a number of stages, the one thing left to choose is how evenly they are filled."""
    if order.optimize == "throughput":
        return costs.BUSY.rows / costs.total_speed(model, placement)
    if order.stages:
        return min(max(costs.stage_seconds(model, stage, _MIXED) for stage in replica) for replica in placement)
    return 1 / costs.stream_speed(model, placement)


def _units(model: Model, machines: Sequence[Machine], ranks: int) -> list[Unit]:
    """Fastest first. Ranks wait for each other, so each goes with those of its engine that are nearest in speed."""
    by_speed = sorted(machines, key=lambda m: (costs.layer_seconds(model, (m,), costs.ONE_STREAM), m.name))
    if ranks == 1:
        return [(machine,) for machine in by_speed]
    a, units = model.architecture, []
    # MLX shards only evenly, and only what is dense.
    suits_mlx = a.kv_heads % ranks == 0 and a.mlp % ranks == 0 and not a.experts
    for engine in ("cpu", "mlx")[: 1 + suits_mlx] if a.family in FAMILIES and ranks <= most_ranks(a) else ():
        able = [machine for machine in by_speed if machine.engine == engine and machine.can_rank]
        for start in range(0, len(able) - ranks + 1, ranks):
            # Each rank calls those before it.
            units.append(tuple(sorted(able[start : start + ranks], key=lambda m: (m.is_private, m.name))))
    return sorted(units, key=lambda unit: costs.layer_seconds(model, unit, costs.ONE_STREAM))


def _place(model: Model, units: list[Unit], order: ModelOrder) -> Placement:
    if order.optimize == "throughput" and not order.stages:
        found = _best_division(model, units, order) if len(units) <= _EXHAUSTIVE_UNITS else ()
        found = found or _more_replicas(model, units, order, ())
        if found and len(found) >= (order.replicas or 1):
            return found
    first = _first_replica(model, units, order)
    if first is None:
        return ()
    found = first, *_more_replicas(model, _unused(units, (first,)), order, (first,))
    if len(found) < (order.replicas or 0):  # smaller replicas may make up the number
        return max(found, _more_replicas(model, units, order, ()), key=len)
    return found


def _first_replica(model: Model, units: list[Unit], order: ModelOrder) -> Replica | None:
    def seconds(replica: Replica) -> float:
        return _seconds(model, order, (replica,))

    holders_first = sorted(units, key=lambda unit: unit[0].held is None)
    held = already_held(model, [unit[0] for unit in units if len(unit) == 1])
    if not order.stages:
        chain = partial(_chain, model, order)
        in_place = [held, chain([unit for unit in units if unit[0].held])]
        return _unless_much_slower(in_place, chain(units), seconds)
    largest_first = sorted(units, key=lambda unit: -min(machine.memory_bytes for machine in unit))
    for count in range(min(order.stages, len(units), model.architecture.layers), 0, -1):
        teams = [_chain(model, order, ranking[:count]) for ranking in (holders_first, units, largest_first)]
        if best := min(filter(None, teams), key=seconds, default=None):
            return _unless_much_slower([held if held and len(held) == count else None, teams[0]], best, seconds)
    return None


def _unless_much_slower(
    preferred: list[Replica | None], best: Replica | None, seconds: Callable[[Replica], float]
) -> Replica | None:
    return best and next((each for each in preferred if each and seconds(each) <= _WORTH_LOADING * seconds(best)), best)


def _chain(model: Model, order: ModelOrder, units: Sequence[Unit]) -> Replica | None:
    if order.optimize == "latency" and not order.stages:
        return chains.quickest(model, units)
    load = costs.BUSY if order.optimize == "throughput" else _MIXED
    return chains.most_even(model, units, load, may_skip=not order.stages)


def _more_replicas(model: Model, units: list[Unit], order: ModelOrder, kept: Placement) -> Placement:
    wanted = max((order.replicas or len(units) + len(kept)) - len(kept), 0)
    found = list(itertools.islice(_small_replicas(model, units, order), wanted))
    if order.optimize == "latency" and not order.replicas and found:
        slowest = _USELESSLY_SLOW / costs.stream_speed(model, kept or tuple(found))
        return tuple(replica for replica in found if costs.step_seconds(model, replica) <= slowest)
    if order.optimize == "throughput" and not order.stages:  # whoever is left over may lighten a slowest stage
        spare = _unused(units, tuple(found))
        for index, replica in enumerate(found[: len(spare)]):
            found[index] = (
                _chain(model, order, [stage.unit for stage in replica] + spare[index :: len(found)]) or replica
            )
    return tuple(found)


def _small_replicas(model: Model, units: list[Unit], order: ModelOrder) -> Iterator[Replica]:
    """First those that are in place, and then each time the next fastest units that suffice."""
    holders = [unit[0] for unit in units if len(unit) == 1 and unit[0].held]
    while (held := already_held(model, holders)) and len(held) == (order.stages or len(held)):
        yield held
        units = _unused(units, (held,))
        holders = [unit[0] for unit in units if unit[0].held]
    layers, team, room = model.architecture.layers, list[Unit](), dict[str, int]()
    for unit in units:
        room[unit[0].name] = costs.most_layers(model, unit, False, False)
        team += [unit] * bool(room[unit[0].name])
        if len(team) > min(order.stages or layers, layers):
            team.remove(min(team, key=lambda member: room[member[0].name]))
        if not order.stages and costs.most_layers(model, unit, True, True) == layers:
            team.remove(unit)
            yield (Stage(unit, 0, layers),)
            continue
        may_fit = sum(room[member[0].name] for member in team) >= layers
        if may_fit and len(team) >= min(order.stages or 1, layers) and (replica := _chain(model, order, team)):
            team = _unused(team, (replica,))
            yield replica


def _best_division(model: Model, units: list[Unit], order: ModelOrder) -> Placement:
    @cache
    def chain(members: tuple[int, ...]) -> Replica | None:
        return chains.most_even(model, [units[member] for member in members], costs.BUSY, may_skip=False)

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


def _unused(units: Sequence[Unit], placement: Placement) -> list[Unit]:
    used = {machine.name for replica in placement for stage in replica for machine in stage.unit}
    return [unit for unit in units if not any(machine.name in used for machine in unit)]
