"""Why a plan is as it is, in words."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardctl.broker.core.planning import contexts, costs, notes, planner
from shardctl.broker.core.planning.costs import ONE_STREAM, GroupCosts
from shardctl.broker.core.planning.plan import Machine, Placement, PlannedStage
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.models.support import Support
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlannedShard, PlanReport, WorkerVerdict

_SHORTEST_USEFUL_CONTEXT = 128
_WORTH_SUGGESTING = 1.1
_MOST_RANKS_SUGGESTED = 8
# More of them than this change nothing about whether a model fits.
_LARGEST_MACHINES = 128


def report(
    model: Model, machines: Sequence[Machine], options: ServeOptions, placement: Placement, unusable: Mapping[str, str]
) -> PlanReport:
    """`unusable` says why each of the other workers is not among `machines`."""
    shards = []
    verdicts = {}
    for number, replica in enumerate(placement):
        for stage in replica:
            reason = _why_in(model, options, stage, len(replica), number)
            for machine, spec in zip(stage.group, stage.specs(model), strict=True):
                shard = PlannedShard(
                    worker=machine.name,
                    layers=(spec.start, spec.end),
                    replica=number,
                    rank=spec.rank,
                    memory_bytes=spec.memory_bytes,
                )
                shards.append(shard)
                verdicts[machine.name] = WorkerVerdict(machine.name, True, reason)
    for machine in (machine for machine in machines if machine.name not in verdicts):
        verdicts[machine.name] = WorkerVerdict(machine.name, False, _why_out(model, options, machine, placement))
    problem = None if placement else f"{options.id} {shortfall(model, machines, options)}"
    if unusable and not machines:
        name, why = next(iter(unusable.items()))
        problem = f"{problem} Worker {name!r} is out because {why.rstrip('.')}."
    return PlanReport(
        model=options.id,
        dtype=model.dtype,
        layers=model.architecture.layer_count,
        context=model.context,
        shards=tuple(shards),
        tokens_per_second=round(costs.stream_speed(model, placement), 2),
        total_tokens_per_second=round(costs.total_speed(model, placement), 2),
        workers=(*verdicts.values(), *(WorkerVerdict(name, False, why) for name, why in unusable.items())),
        problem=problem,
        suggestion=departure(model, options, placement) or _ranks_that_would_help(model, machines, options, placement),
        note=notes.about(model if placement else model.at_full_context),
        full_context=model.at_full_context.context,
        weight_bytes=model.weight_bytes,
        tower_bytes=model.tower.weight_bytes if model.tower else None,
        gives_vectors=model.architecture.pooling is not None,
    )


def inability(model: Model, engine: str, support: Support) -> str | None:
    """Why a worker's engine cannot run the model, if it cannot."""
    if model.runs_on(support):
        return None
    missing = ", ".join(sorted(model.missing_from(support)))
    return f"its {engine} engine cannot run {model.architecture.family} in {model.dtype}, for lack of {missing}"


def departure(model: Model, options: ServeOptions, placement: Placement) -> str | None:
    """How a placement falls short of what the options ask for."""
    ranks = options.tensor_parallel or 1
    if placement and all(len(replica[0].group) < ranks for replica in placement):
        return (
            f"It runs as a pipeline: --tensor-parallel {ranks} needs {ranks} workers of one engine that can slice "
            "this model, hold it and reach each other. docs/planning.md says which engines can, and with what option."
            f"{_unsliced_blocks(model, placement)}"
        )
    if 0 < len(placement) < (options.replicas or 0):
        return f"There is room for {len(placement)} of {options.replicas} replicas."
    if 0 < (stages := max(map(len, placement), default=0)) < (options.stages or 0):
        return (
            f"It runs in {stages} of the {options.stages} stages that were asked for, with the same answers. "
            "Each stage needs a worker and a layer of its own."
        )
    return None


def _unsliced_blocks(model: Model, placement: Placement) -> str:
    """A sentence for each engine in the placement that slices some blocks, but not all of the model's."""
    machines = (machine for replica in placement for stage in replica for machine in stage.group)
    kinds = model.architecture.block_kinds
    lacking = {machine.engine: kinds - machine.slicing.blocks for machine in machines if machine.slicing}
    return "".join(
        f" The {engine} engine cannot slice {', '.join(sorted(blocks))}."
        for engine, blocks in lacking.items()
        if blocks
    )


def shortfall(model: Model, machines: Sequence[Machine], options: ServeOptions) -> str:
    """By how much the model does not fit, and which options would make it."""
    if not machines:
        return "has no worker that can run it."
    model = contexts.choices(model)[-1]
    whole = ShardSpec(model, 0, model.architecture.layer_count)
    most = options.stages * (options.tensor_parallel or 1) if options.stages else len(machines)
    largest = sorted(machines, key=lambda machine: -machine.memory_bytes)
    memory = sum(machine.memory_bytes for machine in largest[:most])
    count = min(most, len(machines))
    workers = "its one worker has" if count == 1 else f"its {count} workers have"
    unevenly = ""
    if memory >= whole.memory_bytes:
        unevenly = (
            _uncut_layers(model, largest[:_LARGEST_MACHINES], options) or ", which does not divide into whole layers"
        )
    even_so = f" even with a context of {model.context:,}" if model.contexts else ""
    first_remedy = "Raise --stages" if count < len(machines) else "Add a worker or memory"
    remedies = [first_remedy, *_options_that_fit(model, largest[:_LARGEST_MACHINES], options)]
    tower = f"{format_bytes(model.tower.memory_bytes)} for pictures, which --mmproj off saves, " if model.tower else ""
    problem = (
        f"needs {format_bytes(whole.memory_bytes)} ({format_bytes(whole.weight_bytes)} of {model.dtype} weights, "
        f"{tower}{format_bytes(whole.kv_bytes)} of KV cache and {format_bytes(whole.scratch_bytes)} of scratch)"
        f"{even_so}, but {workers} {format_bytes(memory)}{unevenly}. {', or use '.join(remedies)}."
    )
    return f"{problem} {widened}" if (widened := notes.widening(model)) else problem


def _uncut_layers(model: Model, machines: Sequence[Machine], options: ServeOptions) -> str | None:
    """The layers that must stay together, if the model would fit but for that."""
    cuts = model.architecture.forbidden_cuts
    if not cuts or not _fits(
        replace(model, architecture=replace(model.architecture, forbidden_cuts=())), machines, options
    ):
        return None
    together = ShardSpec(model, min(cuts) - 1, max(cuts) + 1)
    return (
        f". Layers {together.start}-{together.end - 1} share a KV cache, so they cannot be split, and need "
        f"{format_bytes(together.memory_bytes)} on one worker"
    )


def _fits(model: Model, machines: Sequence[Machine], options: ServeOptions) -> bool:
    return bool(planner.place(model, machines, replace(options, replicas=1, optimize="latency")))


def _options_that_fit(model: Model, machines: Sequence[Machine], options: ServeOptions) -> list[str]:
    quantised: tuple[Dtype, ...] = ("q8", "q4")
    smaller = [dtype for dtype in quantised if _converted(model, dtype).weight_bytes < model.weight_bytes]
    halved = (model.context >> shift for shift in range(1, model.context.bit_length()))
    shorter = [context for context in halved if context >= _SHORTEST_USEFUL_CONTEXT]

    def fits(dtype: str, context: int) -> bool:
        other = replace(model, context=context, kv_tokens=model.kv_tokens * context // model.context)
        if dtype != model.dtype:
            other = _converted(other, dtype)
        return _fits(other, machines, options)

    by_context = next((f"--context {context}" for context in shorter if fits(model.dtype, context)), None)
    by_dtype = next((f"--dtype {dtype}" for dtype in smaller if fits(dtype, model.context)), None)
    by_both = (f"--dtype {d} --context {c}" for c in shorter for d in smaller if fits(d, c))
    return list(filter(None, [by_context, by_dtype or next(by_both, None)]))


def _converted(model: Model, dtype: str) -> Model:
    return replace(model, dtype=dtype, measured=None, kept_encodings=frozenset())


def _why_in(model: Model, options: ServeOptions, stage: PlannedStage, stages: int, replica: int) -> str:
    took = f"{_ms(costs.stage_seconds(model, stage, ONE_STREAM))} a token"
    if stages == 1 and (options.stages or len(stage.group) > 1):
        why = "as the options ask"
    elif stages == 1:
        why = "adds a replica, for when there is load" if replica else "holds it all, and no split would be faster"
    elif _is_full(model, stage):
        why = "has all the layers that its memory takes"
    elif options.stages or options.optimize == "throughput":
        why = "has a share in proportion to its speed"
    elif (held := stage.group[0].held) and (held.start, held.end) == (stage.start, stage.end):
        why = "keeps the layers that it holds, since moving them would gain little"
    else:
        why = "has the layers that the others have no room for"
    return f"{why}; {took}"


def _is_full(model: Model, stage: PlannedStage) -> bool:
    own = GroupCosts(model, stage.group)
    layers = model.architecture.layer_count
    if own.are_layers_equal:
        return stage.end - stage.start >= own.max_layers(stage.start == 0, stage.end == layers)
    has_room_before = stage.start > 0 and own.fits(stage.start - 1, stage.end)
    has_room_after = stage.end < layers and own.fits(stage.start, stage.end + 1)
    return not (has_room_before or has_room_after)


def _why_out(model: Model, options: ServeOptions, machine: Machine, placement: Placement) -> str:
    own = GroupCosts(model, (machine,))
    if not own.max_layers():
        return f"its {format_bytes(machine.memory_bytes)} have no room for a layer"
    if not placement:
        return "the model does not fit"
    if options.stages or options.replicas or options.tensor_parallel:
        return "the stages, ranks and replicas that were asked for are filled without it"
    if machine.is_overflow and options.optimize == "latency":
        return "it stands beside a GPU, for layers that find no room on faster workers"
    layer = own.layer_seconds(ONE_STREAM)
    hop = own.fixed_seconds(is_first=False, is_last=False, workload=ONE_STREAM)
    slowest = max(GroupCosts(model, stage.group).layer_seconds(ONE_STREAM) for stage in placement[0])
    if layer <= slowest:
        return f"it is no faster than the others once a stage's {_ms(hop)} are added, and it makes no useful replica"
    return (
        f"it would not make the model faster: a layer takes it {_ms(layer)} where others take {_ms(slowest)} at most, "
        f"a stage on it adds {_ms(hop)}, and it makes no useful replica"
    )


def _ranks_that_would_help(
    model: Model, machines: Sequence[Machine], options: ServeOptions, placement: Placement
) -> str | None:
    if options.tensor_parallel or not placement:
        return None
    speeds = {}
    for ranks in range(2, min(model.architecture.max_ranks, len(machines), _MOST_RANKS_SUGGESTED) + 1):
        other = planner.place(
            model, machines, replace(options, tensor_parallel=ranks, stages=None, replicas=1, optimize="latency")
        )
        speeds[ranks] = costs.stream_speed(model, other) if other and len(other[0][0].group) == ranks else 0.0
    best = max(speeds, key=speeds.__getitem__, default=None)
    if best is None or speeds[best] < _WORTH_SUGGESTING * costs.stream_speed(model, placement):
        return None
    return f"--tensor-parallel {best} would give one stream about {speeds[best]:.1f} tokens/s."


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
