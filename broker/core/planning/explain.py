"""Why a plan is as it is, in words."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardctl.broker.core.planning import costs, planner
from shardctl.broker.core.planning.costs import ONE_STREAM, Machine, Placement, PlannedStage
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.models.spec import BYTES_PER_WEIGHT, Dtype, Model, ServedDtype, ShardSpec
from shardctl.shared.models.tensor_parallel import most_ranks
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlannedShard, PlanReport, WorkerVerdict

_SHORTEST_USEFUL_CONTEXT = 128
_WORTH_SUGGESTING = 1.1
# More of them than this change nothing about whether a model fits.
_LARGEST_MACHINES = 128


def report(
    model: Model, machines: Sequence[Machine], order: ServeOptions, placement: Placement, unusable: Mapping[str, str]
) -> PlanReport:
    """`unusable` says why each of the other workers is not among `machines`."""
    shards, verdicts = [], {}
    for number, replica in enumerate(placement):
        for stage in replica:
            for machine, spec in zip(stage.unit, stage.specs(model), strict=True):
                shards.append(PlannedShard(machine.name, (spec.start, spec.end), number, spec.rank, spec.memory_bytes))
                verdicts[machine.name] = WorkerVerdict(
                    machine.name, True, _why_in(model, order, stage, len(replica), number)
                )
    for machine in (machine for machine in machines if machine.name not in verdicts):
        verdicts[machine.name] = WorkerVerdict(machine.name, False, _why_out(model, order, machine, placement))
    return PlanReport(
        model=order.name,
        dtype=model.dtype,
        layers=model.architecture.layer_count,
        context=model.context,
        shards=tuple(shards),
        tokens_per_second=round(costs.stream_speed(model, placement), 2),
        total_tokens_per_second=round(costs.total_speed(model, placement), 2),
        workers=(*verdicts.values(), *(WorkerVerdict(name, False, why) for name, why in unusable.items())),
        problem=None if placement else f"{order.name} {shortfall(model, machines, order)}",
        suggestion=departure(order, placement) or _ranks_that_would_help(model, machines, order, placement),
    )


def departure(order: ServeOptions, placement: Placement) -> str | None:
    """How a placement falls short of what was ordered."""
    ranks = order.tensor_parallel or 1
    if placement and all(len(replica[0].unit) < ranks for replica in placement):
        return (
            f"It runs as a pipeline: --tensor-parallel {ranks} needs that many cpu workers, or mlx workers with "
            "--mlx-distributed, that can hold it and reach each other."
        )
    if 0 < len(placement) < (order.replicas or 0):
        return f"There is room for {len(placement)} of {order.replicas} replicas."
    if 0 < (stages := max(map(len, placement), default=0)) < (order.stages or 0):
        return f"It has {stages} of {order.stages} stages, for want of workers or layers."
    return None


def shortfall(model: Model, machines: Sequence[Machine], order: ServeOptions) -> str:
    """By how much the model does not fit, and which options would make it."""
    if not machines:
        return "has no worker that can run it."
    whole = ShardSpec(model, 0, model.architecture.layer_count)
    most = order.stages * (order.tensor_parallel or 1) if order.stages else len(machines)
    largest = sorted(machines, key=lambda machine: -machine.memory_bytes)
    memory, count = sum(machine.memory_bytes for machine in largest[:most]), min(most, len(machines))
    workers = "its one worker has" if count == 1 else f"its {count} workers have"
    unevenly = ", which does not divide into whole layers" if memory >= whole.memory_bytes else ""
    first_remedy = "Raise --stages" if count < len(machines) else "Add a worker or memory"
    remedies = [first_remedy, *_options_that_fit(model, largest[:_LARGEST_MACHINES], order)]
    return (
        f"needs {format_bytes(whole.memory_bytes)} ({format_bytes(whole.weight_bytes)} of {model.dtype} weights, "
        f"{format_bytes(whole.kv_bytes)} of KV cache and {format_bytes(whole.scratch_bytes)} of scratch), but "
        f"{workers} {format_bytes(memory)}{unevenly}. {', or use '.join(remedies)}."
    )


def _options_that_fit(model: Model, machines: Sequence[Machine], order: ServeOptions) -> list[str]:
    quantised: tuple[Dtype, ...] = ("q8", "q4")
    smaller = [dtype for dtype in quantised if BYTES_PER_WEIGHT[dtype] < BYTES_PER_WEIGHT[model.dtype]]
    halved = (model.context >> shift for shift in range(1, model.context.bit_length()))
    shorter = [context for context in halved if context >= _SHORTEST_USEFUL_CONTEXT]

    def fits(dtype: ServedDtype, context: int) -> bool:
        kv_tokens, measured = (
            model.kv_tokens * context // model.context,
            model.measured if dtype == model.dtype else None,
        )
        other = replace(model, dtype=dtype, context=context, kv_tokens=kv_tokens, measured=measured)
        return bool(planner.place(other, machines, replace(order, replicas=1, optimize="latency")))

    by_context = next((f"--context {context}" for context in shorter if fits(model.dtype, context)), None)
    by_dtype = next((f"--dtype {dtype}" for dtype in smaller if fits(dtype, model.context)), None)
    by_both = (f"--dtype {d} --context {c}" for c in shorter for d in smaller if fits(d, c))
    return list(filter(None, [by_context, by_dtype or next(by_both, None)]))


def _why_in(model: Model, order: ServeOptions, stage: PlannedStage, stages: int, replica: int) -> str:
    took = f"{_ms(costs.stage_seconds(model, stage, ONE_STREAM))} a token"
    is_full = costs.most_layers(model, stage.unit, stage.start == 0, stage.end == model.architecture.layer_count)
    if stages == 1:
        why = "adds a replica, for when there is load" if replica else "holds it all, and no split would be faster"
        why = why if not order.stages and len(stage.unit) == 1 else "as ordered"
    elif is_full == stage.end - stage.start:
        why = "has all the layers that its memory takes"
    elif order.stages or order.optimize == "throughput":
        why = "has a share in proportion to its speed"
    elif (held := stage.unit[0].held) and (held.start, held.end) == (stage.start, stage.end):
        why = "keeps the layers that it holds, since moving them would gain little"
    else:
        why = "has the layers that the others have no room for"
    return f"{why}; {took}"


def _why_out(model: Model, order: ServeOptions, machine: Machine, placement: Placement) -> str:
    if not costs.most_layers(model, (machine,), False, False):
        return f"its {format_bytes(machine.memory_bytes)} have no room for a layer"
    if not placement:
        return "the model does not fit"
    if order.stages or order.replicas or order.tensor_parallel:
        return "the stages, ranks and replicas that were ordered are filled without it"
    layer = costs.layer_seconds(model, (machine,), ONE_STREAM)
    hop = costs.fixed_seconds(model, (machine,), False, False, ONE_STREAM)
    slowest = max(costs.layer_seconds(model, stage.unit, ONE_STREAM) for stage in placement[0])
    if layer <= slowest:
        return f"it is no faster than the others once a stage's {_ms(hop)} are added, and it makes no useful replica"
    return (
        f"it would not make the model faster: a layer takes it {_ms(layer)} where others take {_ms(slowest)} at most, "
        f"a stage on it adds {_ms(hop)}, and it makes no useful replica"
    )


def _ranks_that_would_help(
    model: Model, machines: Sequence[Machine], order: ServeOptions, placement: Placement
) -> str | None:
    if order.tensor_parallel or not placement:
        return None
    speeds = {}
    for ranks in range(2, min(most_ranks(model.architecture), len(machines), 8) + 1):
        other = planner.place(
            model, machines, replace(order, tensor_parallel=ranks, stages=None, replicas=1, optimize="latency")
        )
        speeds[ranks] = costs.stream_speed(model, other) if other and len(other[0][0].unit) == ranks else 0.0
    best = max(speeds, key=speeds.__getitem__, default=None)
    if best is None or speeds[best] < _WORTH_SUGGESTING * costs.stream_speed(model, placement):
        return None
    return f"--tensor-parallel {best} would give one stream about {speeds[best]:.1f} tokens/s."


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
