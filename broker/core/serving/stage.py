"""One stage of a running pipeline: its workers, the steps that they have been sent, and when those are due."""

import math
from collections import deque

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.shard_sizes import Workload, sizes_of
from shardctl.broker.core.serving.step import ScheduledStep
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.speeds import Speeds

HIDDEN_VALUE_BYTES = 4  # hidden states cross the wire as float32

# A step is late when it takes this many times what the stage's earlier steps predict.
_LATENESS_FACTOR = 8
# Until it has run a step, a stage is taken to read its weights no faster than this.
_ASSUMED_BYTES_PER_SECOND = 1e9
# A vision tower runs on the processor, whatever the engine's speeds, and no processor is taken to be slower than this.
_SLOWEST_MULTIPLY_ADDS_PER_SECOND = 2e9


class StageRank:
    """One worker's part in a stage, over the data connection that it had when it was placed."""

    def __init__(self, worker: Worker, spec: ShardSpec) -> None:
        assert worker.data is not None
        self.worker = worker
        self.spec = spec
        self.peer = worker.data
        self.memory_bytes = spec.memory_bytes  # slow to compute, and summed at every plan
        self.training_bytes = 0  # more, while a job trains on it
        self.steps = 0
        self.busy_seconds = 0.0
        self._link = worker.link

    @property
    def is_lost(self) -> bool:
        return self.worker.link != self._link


class Stage:
    """Consecutive layers of a pipeline, on one worker or, with tensor parallelism, on several ranks."""

    def __init__(self, index: int, ranks: list[StageRank], planned_speeds: Speeds, now: float) -> None:
        spec = ranks[0].spec
        self.index = index  # in its pipeline
        self.ranks = ranks
        self.queue: deque[ScheduledStep] = deque()  # sent, and not yet answered
        self.busy_since = now  # when it began the first step in the queue
        self._planned_speeds = planned_speeds
        self._sizes = sizes_of(spec)
        bandwidth = min(_ASSUMED_BYTES_PER_SECOND, planned_speeds.memory_bytes_per_second)
        self._seconds_per_pass = spec.streamed_bytes / bandwidth  # see `_weight_passes`
        self._link_failure = ""

    @property
    def loss(self) -> str:
        """A sentence on what has put it out of action. Empty while it works."""
        for rank in self.ranks:
            if rank.is_lost:
                return f"Worker {rank.worker.name!r} {rank.worker.unlink_reason}."
        return self._link_failure

    def record_link_failure(self, rank: StageRank, reason: str) -> None:
        """Its ranks can no longer reach each other, which is the fault of no one worker."""
        self._link_failure = f"Worker {rank.worker.name!r} lost its link to another rank ({reason:.300})."

    def enqueue(self, step: ScheduledStep, now: float) -> None:
        if not self.queue:
            self.busy_since = now
        self.queue.append(step)

    def finish_step(self, compute_seconds: float, now: float) -> ScheduledStep:
        """Take the first step off the queue, and learn from how long it took."""
        step = self.queue.popleft()
        for rank in self.ranks:  # they compute in lockstep
            rank.steps += 1
            rank.busy_seconds += compute_seconds
        # Timed here rather than at the worker, so that a slow link counts too.
        elapsed = now - self.busy_since
        if not step.to_encode:
            measured = elapsed / _weight_passes(step)
            self._seconds_per_pass = max(measured, (self._seconds_per_pass + measured) / 2)
        if step.tokens and len(self.ranks) == 1:  # the time of one of several ranks includes waiting for the others
            self._update_speed_estimate(step, compute_seconds, elapsed)
        self.busy_since = now
        return step

    def deadline(self, epoch: str, step_timeout: float) -> float:
        """When its workers are taken to be stuck, unless they have answered."""
        allowed = step_timeout
        if self.queue:
            allowed += self._longest_seconds(self.queue[0])
        elif all(rank.worker.shard_report(epoch) for rank in self.ranks):
            return math.inf
        # With no step either, a worker that has not taken up its shard may be stuck in a step of an earlier epoch.
        return max(rank.worker.deadline(self.busy_since, allowed) for rank in self.ranks)

    def _longest_seconds(self, step: ScheduledStep) -> float:
        tower = self.ranks[0].spec.tower
        if tower and step.to_encode:
            tile = step.to_encode.placed.tile
            return tower.multiply_adds(tile.height, tile.width) / _SLOWEST_MULTIPLY_ADDS_PER_SECOND
        return _LATENESS_FACTOR * self._seconds_per_pass * _weight_passes(step)

    def _update_speed_estimate(self, step: ScheduledStep, compute_seconds: float, elapsed: float) -> None:
        worker = self.ranks[0].worker
        spec = self.ranks[0].spec
        rows = len(step.tokens)
        load = Workload(rows=rows, sampled=len(step.sample_requests), context=sum(span.start for span in step.spans))
        bytes_read, multiply_adds = self._sizes.work(spec.start, spec.end, load)
        estimate = worker.speed_estimate(spec.model, self._planned_speeds)
        estimate.record_step(compute_seconds / step.rounds, rows, bytes_read, multiply_adds)

        # The rest of the time was the network's, unless the worker had other steps to run.
        if not self.queue and worker.last_step_at < self.busy_since:
            wire_bytes = costs.hidden_state_bytes(spec.model.architecture.hidden, rows, spec.is_first, spec.is_last)
            estimate.record_round_trip(elapsed - compute_seconds, wire_bytes)


def _weight_passes(step: ScheduledStep) -> float:
    """A step's rough cost, in passes over the weights. Rows share a pass, and attention grows with their position."""
    return step.rounds * (1 + sum(span.count * (1 + span.start / 2048) for span in step.spans) / 4)
