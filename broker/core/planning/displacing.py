"""Which on-demand models give way to a model that needs their memory."""

from collections.abc import Callable, Collection, Sequence

from shardctl.broker.core.planning import planner
from shardctl.broker.core.planning.contexts import Plan
from shardctl.shared.protocol.options import ServeOptions


def choose(
    options: ServeOptions, idle: Sequence[str], busy: Sequence[str], plan_without: Callable[[Collection[str]], Plan]
) -> frozenset[str]:
    """Return those that are needed, the earliest in each list first. Busy ones go only if the idle are not enough.

    If the model does not fit even without all of them, it is all of them, so that the planner can say what is lacking.
    """
    if not idle and not busy:
        return frozenset()
    candidates = list(idle)
    best = plan_without(candidates)
    if not best.placement and busy:
        candidates += busy
        best = plan_without(candidates)
    displaced = frozenset(candidates)
    if not best.placement:
        return displaced
    for name in reversed(candidates):
        if _is_as_good(options, plan_without(displaced - {name}), best):
            displaced -= {name}
    return displaced


def _is_as_good(options: ServeOptions, plan: Plan, best: Plan) -> bool:
    """Whether it fits, with as much context, and comes as near to the options."""
    if not plan.placement or plan.model.kv_tokens < best.model.kv_tokens:
        return False
    return not planner.is_nearer(options, best.placement, plan.placement)
