"""Which context a model gets, if the operator left that open: the longest that costs nothing but free memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.planning import costs, planner
from shardctl.broker.core.planning.plan import Placement
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class Plan(NamedTuple):
    """A placement, and the model with the context for which it was made."""

    model: Model
    placement: Placement = ()


def choices(model: Model, needed_tokens: int = 0) -> list[Model]:
    """The model with each context that it may have, longest first.

    Where one is too short for the answers under way, it grows to the size of its KV cache, which takes no more memory.
    """
    full = model.at_full_context
    found = []
    for choice in map(full.with_context, full.contexts or [full.context]):
        if choice.context < needed_tokens:
            found.append(replace(choice, context=min(choice.kv_tokens, full.context)))
        else:
            found.append(choice)
    return found


def sufficient(model: Model, needed_tokens: int) -> list[Model]:
    """The choices that let the answers under way go on."""
    full, *shorter = choices(model, needed_tokens)
    return [full, *(choice for choice in shorter if choice.context >= needed_tokens)]


def longest(
    models: Sequence[Model],
    options: ServeOptions,
    place: Callable[[Model], Placement],
    room_for_others: Callable[[Plan], int] = lambda plan: 0,
) -> Plan:
    """The plan for the first of `models` that is as good as that for the last, which has the shortest context.

    `room_for_others` counts the waiting models that fit beside a plan.
    """
    shortest = Plan(models[-1], place(models[-1]))
    if not shortest.placement:
        return shortest
    for model in models[:-1]:
        plan = Plan(model, place(model))
        if is_cramped(options, plan, shortest):
            continue
        if planner.is_clearly_faster(model, options, shortest.placement, plan.placement):
            continue
        if room_for_others(plan) >= room_for_others(shortest):
            return plan
    return shortest


def is_cramped(options: ServeOptions, plan: Plan, other: Plan) -> bool:
    """Whether, unlike the other, it does not fit, falls short of the options, or is spread over more machines."""
    if not plan.placement or not other.placement:
        return bool(other.placement)
    if planner.is_nearer(options, other.placement, plan.placement):
        return True
    return _machines_of_a_stream(plan) > _machines_of_a_stream(other)


def _machines_of_a_stream(plan: Plan) -> int:
    fastest = min(plan.placement, key=lambda replica: costs.step_seconds(plan.model, replica))
    return sum(len(stage.group) for stage in fastest)
