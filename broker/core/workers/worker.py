"""What the broker knows of one worker."""

import math
from typing import NamedTuple

from shardctl.broker.core.outbox import Outbox, Peer
from shardctl.broker.core.workers.speed_estimate import SpeedEstimate
from shardctl.shared.errors import Failure
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from shardctl.shared.protocol.messages import Assign, Capabilities, ShardReport
from shardctl.shared.protocol.speeds import Speeds

# For how long a worker is avoided after its first fault or failed load. Each further one doubles that, up to a limit.
_BACKOFF_SECONDS = 30.0
_MAX_FAULT_DOUBLINGS = 5
# A load without progress for so long is no excuse for a late step: the engine may be stuck in that step.
_STALLED_LOAD_SECONDS = 120.0
_MAX_LOAD_DOUBLINGS = 10
# How long a sound worker takes, at most, to open the data connection that it has been offered.
_ATTACH_SECONDS = 1.0


class _LoadFailure(NamedTuple):
    failure: Failure  # the latest
    time: float
    times: int


class Worker:
    """The broker's record of one worker process: its two connections, its shards, its speed and its faults."""

    def __init__(self, capabilities: Capabilities, control: Peer, now: float) -> None:
        self.capabilities = capabilities
        self.control = control  # the connection for heartbeats and assignments
        self.data: Peer | None = None  # the connection for steps, once it has attached
        self.link = ""  # the name under which that attaches; a new name ends whatever was placed on the old one
        self.link_offered_at = 0.0
        self.unlink_reason = ""  # why its last link was given up, to follow its name in a sentence
        self.last_heard_at = now
        self.shards: tuple[ShardReport, ...] = ()  # from its last heartbeat
        self.assignment: Assign | None = None  # the last that it was sent for this link
        self.is_draining = False
        self.rank_link_failure = ""  # why it could not link up with other ranks; forgotten when another worker joins

        self.steps = 0
        self.busy_seconds = 0.0
        self.last_step_at = -math.inf  # when it last answered a step, of any model
        self.training_pauses: dict[str, float] = {}  # by epoch: the longest that a job may keep a step waiting
        self.speed_estimates: dict[Model, SpeedEstimate] = {}  # by the model at its full context, like all below

        self._faults = 0  # how often its engine has raised or hung
        self._avoided_until = -math.inf  # after a fault, it is used only if a model needs it
        self._busy_until = -math.inf  # it may be late until then: it is loading, or in a step of an old epoch
        self._shards_changed_at = -math.inf  # when a report last differed, if only in its progress
        self._load_failures: dict[Model, _LoadFailure] = {}

    @property
    def name(self) -> str:
        return self.capabilities.name

    def start_draining(self) -> None:
        self.is_draining = True

    def forget(self, model: Model) -> None:
        self._load_failures.pop(model, None)
        self.speed_estimates.pop(model, None)

    # Its data connection

    def offer_link(self, link: str, now: float) -> None:
        self.link = link
        self.link_offered_at = now
        self.assignment = None

    def attach(self, peer: Peer) -> None:
        self.data = peer

    def unlink(self, reason: str) -> None:
        self.data = None
        self.link = ""
        self.unlink_reason = reason

    def is_attaching(self, now: float) -> bool:
        """Whether its data connection is expected any moment."""
        return self.data is None and self._avoided_until <= now < self.link_offered_at + _ATTACH_SECONDS

    # Its shards

    def assign(self, assignment: Assign, outbox: Outbox) -> None:
        """Tell it what to hold, if that has changed."""
        if assignment != self.assignment:
            self.assignment = assignment
            outbox.send(self.control, assignment)

    def record_heartbeat(self, shards: tuple[ShardReport, ...], now: float) -> None:
        self.last_heard_at = now
        if shards != self.shards:
            self._shards_changed_at = now
        self.shards = shards
        is_loading = any(shard.state == "loading" for shard in shards)
        if is_loading and now < self._shards_changed_at + _STALLED_LOAD_SECONDS:
            self._busy_until = now + SILENCE_SECONDS

    def shard_report(self, epoch: str) -> ShardReport | None:
        return next((shard for shard in self.shards if shard.epoch == epoch), None)

    def held_shard(self, model: Model) -> ShardSpec | None:
        """The part of the model that it has or is loading, for whichever epoch and with whichever context."""
        for shard in self.shards:
            if shard.spec.model.at_full_context == model.at_full_context and shard.state != "failed":
                return shard.spec
        return None

    # Its steps

    def record_step(self, seconds: float, now: float) -> None:
        self.steps += 1
        self.busy_seconds += seconds
        self.last_step_at = now

    def speed_estimate(self, model: Model, initial: Speeds) -> SpeedEstimate:
        model = model.at_full_context
        if model not in self.speed_estimates:
            self.speed_estimates[model] = SpeedEstimate(initial)
        return self.speed_estimates[model]

    def measured_speeds(self, model: Model) -> Speeds | None:
        estimate = self.speed_estimates.get(model.at_full_context)
        return estimate.speeds if estimate else None

    def allow_busy_until(self, time: float) -> None:
        self._busy_until = max(self._busy_until, time)

    def deadline(self, since: float, allowed_seconds: float) -> float:
        """When work that it was given at `since` is overdue. Time spent on other models' steps does not count."""
        started = max(since, self.last_step_at)
        allowed_seconds += sum(self.training_pauses.values())
        return max(started + allowed_seconds * self._backoff_factor, self._busy_until)

    # Its failures

    @property
    def _backoff_factor(self) -> int:
        """Doubles with each fault: a worker that is only slow gets longer, and a broken one is tried less often."""
        return 1 << min(self._faults, _MAX_FAULT_DOUBLINGS)

    def record_fault(self, now: float) -> None:
        self._avoided_until = now + _BACKOFF_SECONDS * self._backoff_factor
        self._faults += 1

    def record_rank_link_failure(self, reason: str) -> None:
        self.rank_link_failure = reason

    def forget_rank_link_failure(self) -> None:
        self.rank_link_failure = ""

    def record_load_failure(self, model: Model, failure: Failure, now: float) -> None:
        model = model.at_full_context
        earlier = self._load_failures[model].times if model in self._load_failures else 0
        self._load_failures[model] = _LoadFailure(failure, time=now, times=earlier + 1)

    def blocking_load_failure(self, model: Model, now: float) -> Failure | None:
        """A failure so recent that the worker is not given the model. It expires, as a full disk may be cleared."""
        last = self._load_failures.get(model.at_full_context)
        if last and now < last.time + _BACKOFF_SECONDS:
            return last.failure
        return None

    def recent_load_failure(self, model: Model, now: float) -> Failure | None:
        """A failure so recent that nothing that works is given up for another try. Each lasts twice as long."""
        last = self._load_failures.get(model.at_full_context)
        if last and now < last.time + _BACKOFF_SECONDS * 2 ** min(last.times, _MAX_LOAD_DOUBLINGS):
            return last.failure
        return None

    def is_trusted(self, model: Model, now: float) -> bool:
        """Whether it has had neither a fault nor a failed load of late."""
        return now >= self._avoided_until and not self.recent_load_failure(model, now)
