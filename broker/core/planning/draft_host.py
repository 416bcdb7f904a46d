"""Where a draft model goes: whole, on one machine, in the memory that the model which it drafts for leaves."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from shardctl.broker.core.planning import contexts, notes, planner, sharing
from shardctl.broker.core.planning.contexts import Plan
from shardctl.broker.core.planning.depth import HORIZON, DraftCost, best_depth
from shardctl.broker.core.planning.plan import Machine, Placement, PlannedStage
from shardctl.broker.core.planning.step_times import StepTimes
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlannedShard, PlanReport

# The share of its guesses that a small model of the same family gets right in a chat.
TYPICAL_ACCEPTANCE = 0.7


def place(draft: Model, machines: Sequence[Machine], target: Plan) -> Plan:
    """The longest context that fits, where it helps most. `machines` have the memory that `target` may use too."""
    left = sharing.memory_left(machines, sharing.memory_of(*target))
    for model in contexts.choices(draft):
        layers = model.architecture.layer_count
        hosts = [machine for machine in left if machine.shard(model, 0, layers).memory_bytes <= machine.memory_bytes]
        if hosts and target.placement:
            plans = [Plan(model, ((PlannedStage((host,), 0, layers),),)) for host in hosts]
            return max(plans, key=lambda plan: (_is_held(plan), stream_speed(target, plan)))
    return Plan(draft)


def plan_beside(
    draft: Model | None,
    hosts: Sequence[Machine],
    choices: Sequence[Model],
    machines: Sequence[Machine],
    options: ServeOptions,
    room_for_others: Callable[[Plan], int] = lambda plan: 0,
) -> Plan:
    """Plan a model on `machines`, with the longest of its contexts that leaves any draft model room on a host."""
    place_model = partial(_place_with_room, draft, hosts, machines, options)
    return contexts.longest(
        choices, options, place_model, lambda plan: room_for_others(plan) + _fits(draft, hosts, plan)
    )


def _place_with_room(
    draft: Model | None, hosts: Sequence[Machine], machines: Sequence[Machine], options: ServeOptions, model: Model
) -> Placement:
    """Layers move to make room for the draft model only if that takes no further machine."""
    plain = Plan(model, planner.place(model, machines, options))
    if not (draft and hosts and plain.placement) or _fits(draft, hosts, plain):
        return plain.placement
    smallest = contexts.choices(draft)[-1]
    host = max(hosts, key=lambda machine: machine.memory_bytes)
    reserved = Counter({host.name: host.shard(smallest, 0, smallest.architecture.layer_count).memory_bytes})
    roomy = Plan(model, planner.place(model, sharing.memory_left(machines, reserved), options))
    is_better = _fits(draft, hosts, roomy) and not contexts.is_cramped(options, roomy, plain)
    return roomy.placement if is_better else plain.placement


def _fits(draft: Model | None, hosts: Sequence[Machine], target: Plan) -> bool:
    return bool(draft and place(draft, hosts, target).placement)


def add_to_report(report: PlanReport, draft: Model | None, hosts: Sequence[Machine], target: Plan) -> PlanReport:
    if not (draft and target.placement):
        return report
    plan = place(draft, hosts, target)
    if not plan.placement:
        return replace(report, note=notes.join(report.note, no_room(draft)))
    ((stage,),) = plan.placement
    (spec,) = stage.specs(plan.model)
    shard = PlannedShard(stage.group[0].name, (spec.start, spec.end), replica=0, rank=0, memory_bytes=spec.memory_bytes)
    return replace(report, draft_shard=shard, drafted_tokens_per_second=round(stream_speed(target, plan), 2))


def no_room(draft: Model) -> str:
    smallest = contexts.choices(draft)[-1]
    needed = format_bytes(ShardSpec(smallest, 0, smallest.architecture.layer_count).memory_bytes)
    return f"It runs without its draft model, since no worker that can run that has {needed} left."


def stream_speed(target: Plan, draft: Plan) -> float:
    """Tokens a second of one stream with this draft model, at the typical acceptance."""
    cost = DraftCost(StepTimes(draft.model, draft.placement[0]), ready=0)
    chances = [TYPICAL_ACCEPTANCE] * HORIZON
    return max(best_depth(StepTimes(target.model, replica), 1, chances, cost).speed for replica in target.placement)


def _is_held(plan: Plan) -> bool:
    return plan.placement[0][0].group[0].held is not None
