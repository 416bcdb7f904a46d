"""When a client that polls the cluster's status may stop."""

import math
import time

from shardctl.client.core.requests import ControlRequest
from shardctl.shared.errors import BrokerError, InvalidRequestError, ModelNotFoundError, RequestTimeoutError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.protocol.status import ModelStatus, Status, Task

POLL_SECONDS = 0.05
_SHORTEST_CALL_SECONDS = 1.0

MODEL_KINDS = {"generate": "a model that generates text", "embed": "an embedding model", "rerank": "a reranker"}
_EXAMPLE_MODELS = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def parse_timeout(seconds: float | None) -> float:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidRequestError(f"timeout must be a number of seconds, not {seconds!r}.")
    return math.inf if seconds is None else seconds


class ReadinessWait:
    """The deadline and the stopping rule of one wait for a model."""

    def __init__(self, model: str | None, timeout: float | None, task: Task = "generate") -> None:
        self._model = model
        self._task = task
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
        model = self._find(call)
        if is_served(model) and not model.problem:
            return True
        self._check_deadline(model)
        return False

    def opened_model(self, call: ControlRequest) -> ModelStatus | None:
        """Return the model as soon as a status shows what kind it is, which is before it is ready."""
        model = self._find(call)
        if is_opened(model):
            return model
        self._check_deadline(model)
        return None

    def _find(self, call: ControlRequest) -> ModelStatus:
        model = find_model(call.result(), self._model, self._task)
        if model.state == "failed" and model.problem:
            raise model.problem.error()
        return model

    def _check_deadline(self, model: ModelStatus) -> None:
        if time.monotonic() >= self._deadline:
            raise RequestTimeoutError(f"The model was not ready within {self._timeout:g} s. {_describe_wait(model)}")


def is_draining(status: Status, name: str) -> bool:
    return any(worker.name == name and worker.state == "draining" for worker in status.workers)


def find_model(status: Status, name: str | None, task: Task = "generate") -> ModelStatus:
    """Look a served model up by its id, alias or other name. None means the first for the task, or else the first."""
    if not status.models:
        raise ModelNotFoundError("The broker serves no model. Start it with --model, or use `shardctl load`.")
    if name is None:
        able = [model for model in status.models if model.task == task]
        opening = [model for model in status.models if model.state == "opening"]  # their tasks are not known yet
        return (able or opening or status.models)[0]
    for model in status.models:
        if model.id in (name, full_name(name)):
            return model
    for model in status.models:
        if name in model.other_names:
            return model
    served = ", ".join(model.id for model in status.models)
    raise ModelNotFoundError(f"The broker does not serve {name!r:.200}, only {served}.")


def is_opened(model: ModelStatus) -> bool:
    return model.layers is not None


def check_task(model: ModelStatus, task: Task) -> None:
    if model.task != task:
        raise InvalidRequestError(
            f"{model.id} is {MODEL_KINDS[model.task]}, and this needs {MODEL_KINDS[task]}. Name one that is served, "
            f"or load one: `shardctl load {_EXAMPLE_MODELS[task]}`."
        )


def is_served(model: ModelStatus) -> bool:
    """Whether loading it is done. For an on-demand model that is once it is open, since requests have it placed."""
    return model.state == "ready" or (model.on_demand and model.state != "opening")


def why_not_ready(model: ModelStatus) -> str | None:
    """None if a request should be sent, even if it may wait for an on-demand model or for a replacement."""
    takes_requests = (is_served(model) or model.is_replacing) and not model.problem
    return None if takes_requests else _describe_wait(model)


def _describe_wait(model: ModelStatus) -> str:
    return model.problem.message if model.problem else f"{model.id} is still {model.state}."
