"""When a client that polls the cluster's status may stop."""

import math
import time

from shardctl.client.core.requests import ControlRequest
from shardctl.shared.errors import BrokerError, InvalidRequestError, ModelNotFoundError, RequestTimeoutError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.protocol.status import ModelStatus, Status

POLL_SECONDS = 0.05
_SHORTEST_CALL_SECONDS = 1.0


def parse_timeout(seconds: float | None) -> float:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidRequestError(f"timeout must be a number of seconds, not {seconds!r}.")
    return math.inf if seconds is None else seconds


class ReadinessWait:
    """The deadline and the stopping rule of one call of `wait_ready`."""

    def __init__(self, model: str | None, timeout: float | None) -> None:
        self._model = model
        self._timeout = parse_timeout(timeout)
        self._deadline = time.monotonic() + self._timeout

    @property
    def call_timeout(self) -> float:
        return max(self._deadline - time.monotonic(), _SHORTEST_CALL_SECONDS)

    def is_over(self, call: ControlRequest) -> bool:
        """Say whether a status shows the model ready, and raise if waiting any longer is pointless."""
        is_late = time.monotonic() >= self._deadline
        if isinstance(call.error, BrokerError) and self._timeout < math.inf and not is_late:
            return False  # with a timeout, the broker itself is waited for
        model = find_model(call.result(), self._model)
        if model.state == "failed" and model.problem:
            raise model.problem.error()
        reason = why_not_ready(model)
        if reason and is_late:
            raise RequestTimeoutError(f"The model was not ready within {self._timeout:g} s. {reason}")
        return reason is None


def is_draining(status: Status, name: str) -> bool:
    return any(worker.name == name and worker.state == "draining" for worker in status.workers)


def find_model(status: Status, name: str | None) -> ModelStatus:
    """Look a served model up by its id, alias or other name. None means the broker's first."""
    if not status.models:
        raise ModelNotFoundError("The broker serves no model. Start it with --model, or use `shardctl load`.")
    for model in status.models:
        if name is None or model.id in (name, full_name(name)):
            return model
    for model in status.models:
        if name in model.other_names:
            return model
    served = ", ".join(model.id for model in status.models)
    raise ModelNotFoundError(f"The broker does not serve {name!r:.200}, only {served}.")


def why_not_ready(model: ModelStatus) -> str | None:
    if model.state == "ready":
        return None
    return model.problem.message if model.problem else f"{model.id} is still {model.state}."
