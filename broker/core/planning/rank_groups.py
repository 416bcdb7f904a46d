"""Which machines are ranks of one stage."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median_high

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.costs import Machine, Placement, RankGroup
from shardctl.shared.models.config import FAMILIES
from shardctl.shared.models.spec import Model
from shardctl.shared.models.tensor_parallel import most_ranks

# Up to so many machines of one engine, every grouping is tried.
_EXHAUSTIVE_MACHINES = 6


def groupings(model: Model, machines: Sequence[Machine], ranks: int) -> list[list[RankGroup]]:
    """The ways of putting machines into units that are worth planning with."""
    if ranks == 1:
        return [[(machine,) for machine in machines]]
    a = model.architecture
    if a.family not in FAMILIES or ranks > most_ranks(a):
        return []
    # MLX shards only evenly, and only what is dense.
    suits_mlx = a.kv_heads % ranks == 0 and a.mlp % ranks == 0 and not a.experts
    by_engine = []
    for engine in ("cpu", "mlx")[: 1 + suits_mlx]:
        able = [m for m in machines if m.engine == engine and m.can_rank]
        able = [m for m in able if costs.most_layers(model, (m,) * ranks, False, False)]
        able.sort(key=lambda m: (costs.layer_seconds(model, (m,) * ranks, costs.ONE_STREAM), m.name))
        by_engine.append(list(_every(able, ranks)) if len(able) <= _EXHAUSTIVE_MACHINES else _likely(able, ranks))
    return [[_in_calling_order(unit) for units in each for unit in units] for each in itertools.product(*by_engine)]


def fastest_first(model: Model, units: Sequence[RankGroup]) -> list[RankGroup]:
    return sorted(units, key=lambda unit: (costs.layer_seconds(model, unit, costs.ONE_STREAM), unit[0].name))


def unused(units: Sequence[RankGroup], placement: Placement) -> list[RankGroup]:
    used = {machine.name for replica in placement for stage in replica for machine in stage.unit}
    return [unit for unit in units if not any(machine.name in used for machine in unit)]


def _every(machines: list[Machine], ranks: int) -> Iterator[list[RankGroup]]:
    if len(machines) < ranks:
        yield []
        return
    first, *others = machines
    for mates in itertools.combinations(others, ranks - 1):
        for rest in _every([other for other in others if other not in mates], ranks):
            yield [(first, *mates), *rest]
    if len(machines) % ranks:
        yield from _every(others, ranks)


def _likely(by_speed: list[Machine], ranks: int) -> list[list[RankGroup]]:
    """A unit is as slow as its slowest rank and as small as its smallest, so like goes with like."""
    usual = median_high(machine.memory_bytes for machine in by_speed)
    large_half_first = sorted(by_speed, key=lambda machine: machine.memory_bytes < usual)
    by_memory = sorted(by_speed, key=lambda machine: -machine.memory_bytes)
    rankings = dict.fromkeys(map(tuple, (by_speed, large_half_first, by_memory)))
    return [[each[end - ranks : end] for end in range(ranks, len(each) + 1, ranks)] for each in rankings]


def _in_calling_order(unit: RankGroup) -> RankGroup:
    """Each rank calls those before it."""
    return tuple(sorted(unit, key=lambda machine: (machine.is_private, machine.name)))
