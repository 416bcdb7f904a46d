"""Why a model has no workers that can run it, and for how long it has had none."""

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.placement import machines
from shardctl.shared.models.spec import Model

OTHER_MODELS_HINT = "Other models take the rest of the workers' memory; `shardctl unload` frees it."


def describe_shortage(
    cluster: ClusterState, name: str, model: Model, shortfall: str, expects_workers: bool, now: float
) -> str:
    """Say why a model is not placed, and what to do. `shortfall` is the planner's explanation."""
    workers = len(machines.usable(cluster.registry, model, now))
    if expects_workers:
        joined = f"{workers} of {max(cluster.settings.min_workers, workers)} have joined"
        return f"{name} is waiting for workers: {joined}. Start one with `shardctl worker`."
    if workers and any(demand.pipelines and not demand.may_give_way for demand in cluster.demands()):
        return f"{name} {shortfall} {OTHER_MODELS_HINT}"
    if workers:
        return f"{name} {shortfall}"
    absence = f"No worker is there to run {name} ({model.architecture.family} in {model.dtype})."
    if engine := model.architecture.delegated_to:
        return f"{absence} Start one with `shardctl worker --engine {engine}`."
    missing = {kind for worker in cluster.registry for kind in model.missing_from(worker.capabilities.support)}
    if missing:
        lack = f"The engines of the workers that are there lack {', '.join(sorted(missing))}."
        return f"{absence} {lack} Start one with `shardctl worker` and another --engine."
    return f"{absence} Start one with `shardctl worker`."


class CapacityWait:
    """The timer of --capacity-wait for one model, which runs while it has no pipeline.

    A load only pauses it. Otherwise loads that keep failing would keep requests waiting for ever.
    """

    def __init__(self, seconds: float, now: float) -> None:
        self._seconds = seconds
        self._started_at = now
        self._paused_at: float | None = None
        self._extended_at = now

    def pause(self, now: float, is_first_load: bool) -> None:
        """A pipeline is being loaded."""
        self._paused_at = now
        if is_first_load:  # the time before workers first came was no shortage
            self._started_at = now

    def reset(self) -> None:
        """A pipeline is ready, so the next wait starts from nothing."""
        self._paused_at = None

    def resume(self, now: float) -> None:
        """The last pipeline has stopped."""
        waited = 0.0 if self._paused_at is None else self._paused_at - self._started_at
        self._started_at = now - waited

    def restart(self, now: float) -> None:
        """Until now it was idle, or waited only for its turn."""
        self._started_at = now
        self._paused_at = None

    def extend_for_model(self, now: float) -> None:
        """Workers are still expected, so the model is not given up, though requests may be."""
        self._extended_at = now

    def is_over_for_model(self, now: float) -> bool:
        return now - max(self._extended_at, self._started_at) > self._seconds

    def is_over_for_request(self, arrived_at: float, now: float) -> bool:
        return now - max(arrived_at, self._started_at) > self._seconds
