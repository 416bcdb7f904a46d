"""The states of a deployment, the transitions between them, and the log of those that were made."""

import logging
from collections import deque
from enum import StrEnum, auto

from shardctl.broker.core.placement.capacity_wait import CapacityWait
from shardctl.shared.errors import Failure
from shardctl.shared.protocol.status import StateTransition

log = logging.getLogger(__name__)

LOGGED_TRANSITIONS = 20
_MAX_REASON_LENGTH = 500


class DeploymentState(StrEnum):
    """What a deployment is doing. Each value is the member's name in lower case, and is shown in the log."""

    OPENING = auto()  # its config is being read
    REOPENING = auto()  # the same, for a model that is remembered from before a restart
    IDLE = auto()  # it is on demand, has no pipeline, and nothing waits for it
    WAITING = auto()  # it has no pipeline, and has not run since it was opened or idle; recovering ones go first
    ADOPTING = auto()  # workers still hold its shards, as after a restart, so it waits a moment for the rest of them
    RECOVERING = auto()  # it has run, and has no pipeline; the memory that it lost is kept for it
    LOADING = auto()  # it has pipelines, and none is ready
    AWAITING_TOKENIZER = auto()  # a pipeline is ready, but no prompt can be tokenized yet
    READY = auto()  # it serves requests
    FAILED = auto()  # it has waited too long for capacity, or no worker can load it; it is still placed if it can be
    CLOSED = auto()  # it could not be opened, or was unloaded


_S = DeploymentState
TRANSITIONS: dict[DeploymentState, set[DeploymentState]] = {
    _S.OPENING: {_S.IDLE, _S.WAITING, _S.CLOSED},
    _S.REOPENING: {_S.IDLE, _S.RECOVERING, _S.CLOSED},
    _S.IDLE: {_S.WAITING, _S.CLOSED},
    _S.WAITING: {_S.IDLE, _S.ADOPTING, _S.LOADING, _S.FAILED, _S.CLOSED},
    _S.ADOPTING: {_S.IDLE, _S.WAITING, _S.RECOVERING, _S.LOADING, _S.FAILED, _S.CLOSED},
    _S.RECOVERING: {_S.IDLE, _S.ADOPTING, _S.LOADING, _S.FAILED, _S.CLOSED},
    _S.LOADING: {_S.IDLE, _S.AWAITING_TOKENIZER, _S.READY, _S.WAITING, _S.RECOVERING, _S.CLOSED},
    _S.AWAITING_TOKENIZER: {_S.READY, _S.LOADING, _S.RECOVERING, _S.CLOSED},
    _S.READY: {_S.IDLE, _S.LOADING, _S.RECOVERING, _S.CLOSED},
    _S.FAILED: {_S.IDLE, _S.WAITING, _S.ADOPTING, _S.RECOVERING, _S.LOADING, _S.CLOSED},
    _S.CLOSED: set(),
}

_WITH_A_READY_PIPELINE = {_S.AWAITING_TOKENIZER, _S.READY}
_WITH_PIPELINES = {_S.LOADING, *_WITH_A_READY_PIPELINE}


class Lifecycle:
    """The state machine of one deployment. Every change of state goes through `transition`."""

    def __init__(self, model_name: str, initial: DeploymentState, capacity_wait_seconds: float, now: float) -> None:
        self.state = initial
        self.problem: Failure | None = None  # why it has no pipeline, once that is known
        self.transitions: deque[StateTransition] = deque(maxlen=LOGGED_TRANSITIONS)  # the latest, oldest first
        self.capacity_wait = CapacityWait(capacity_wait_seconds, now)
        self._model_name = model_name
        self._visited = {initial}

    def transition(self, to: DeploymentState, reason: str, now: float, problem: Failure | None = None) -> None:
        """Move to a state. If it is in that state already, only `problem` changes, and nothing is logged."""
        before = self.state
        assert to is before or to in TRANSITIONS[before], f"{self._model_name} cannot go from {before} to {to}"
        self.problem = problem
        if to is before:
            return

        if before is _S.IDLE:
            self.capacity_wait.restart(now)
        elif to is _S.IDLE:
            self._visited.clear()  # each stay begins like that of a new model
        elif to in _WITH_A_READY_PIPELINE:
            self.capacity_wait.reset()
        elif to in _WITH_PIPELINES and before not in _WITH_PIPELINES:
            self.capacity_wait.pause(now, is_first_load=not self.has_been_placed)
        elif to not in _WITH_PIPELINES and before in _WITH_PIPELINES:
            self.capacity_wait.resume(now)

        self.state = to
        self._visited.add(to)
        entry = StateTransition(round(now, 3), from_state=before.value, to_state=to.value, reason=_shorten(reason))
        self.transitions.append(entry)
        log.debug("%s went from %s to %s: %s", self._model_name, before, to, entry.reason)

    @property
    def has_been_placed(self) -> bool:
        """Whether workers have ever held it, be it for an earlier broker."""
        return _S.LOADING in self._visited or _S.ADOPTING in self._visited

    @property
    def has_been_ready(self) -> bool:
        """Whether this broker has ever had a ready pipeline of it."""
        return not self._visited.isdisjoint(_WITH_A_READY_PIPELINE)

    @property
    def unplaced_state(self) -> DeploymentState:
        """The state in which it waits for workers."""
        has_run = self.has_been_ready or _S.REOPENING in self._visited
        return _S.RECOVERING if has_run else _S.WAITING

    def claims_memory(self, now: float) -> bool:
        """Whether it is about to need the memory that it had, so that models that never ran must not take it."""
        match self.state:
            case _S.RECOVERING:
                return True
            case _S.ADOPTING:
                return self.unplaced_state is _S.RECOVERING
            case _S.REOPENING:  # which may wait for the network
                return not self.capacity_wait.is_over_for_model(now)
            case _:
                return False


def _shorten(reason: str) -> str:
    """A worker's error can be of any length, and every status carries the log."""
    if len(reason) <= _MAX_REASON_LENGTH:
        return reason
    return reason[: _MAX_REASON_LENGTH - 3] + "..."
