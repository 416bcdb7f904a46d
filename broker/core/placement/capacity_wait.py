"""Why a model has no workers that can run it, and for how long it has had none."""

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.placement import machines
from shardctl.shared.models.config import FAMILIES
from shardctl.shared.models.spec import Model

CROWDED = " Other models take the rest; `shardctl unload` frees it."


def describe_lack(cluster: Cluster, name: str, model: Model, shortfall: str, is_gathering: bool, now: float) -> str:
    workers = len(machines.usable(cluster.registry, model, now))
    if is_gathering:
        joined = f"{workers} of {max(cluster.settings.min_workers, workers)} have joined"
        return f"{name} is waiting for workers: {joined}. Start one with `shardctl worker`."
    if workers:
        return f"{name} {shortfall}{CROWDED * bool(cluster.pipelines)}"
    family = model.architecture.family
    engine = "cpu" if family in FAMILIES else "mlx"
    remedy = f"shardctl worker{'' if all(w.supports(model) for w in cluster.registry) else f' --engine {engine}'}"
    return f"No worker is there to run {name} ({family} in {model.dtype}). Start one with `{remedy}`."


class CapacityWait:
    """Counted from the loss of a pipeline. A load only pauses it, or loads that keep failing would never end it."""

    def __init__(self, patience: float, now: float) -> None:
        self._patience = patience
        self._since = self._gathered_at = now
        self._loading_since: float | None = None

    def gathering(self, now: float) -> None:
        """Workers are still expected, so the model is not given up, though requests may be."""
        self._gathered_at = now

    def loading(self, now: float, is_first: bool) -> None:
        self._loading_since = now
        if is_first:  # the time before workers first came was no shortage
            self._since = now

    def ready(self) -> None:
        self._loading_since = None

    def lost(self, now: float) -> None:
        waited = 0.0 if self._loading_since is None else self._loading_since - self._since
        self._since = now - waited

    def gives_up_model(self, now: float) -> bool:
        return self.gives_up_request(self._gathered_at, now)

    def gives_up_request(self, arrived: float, now: float) -> bool:
        return now - max(arrived, self._since) > self._patience
