"""The shards that a worker holds, brought in line with those that the broker wants."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from shardctl.shared.errors import Failure, LinkError, ShardctlError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Assign, ShardReport, Step, StepDone, StepFailed
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.core.shard import Shard
from shardctl.worker.core.stage import Sampler, run_step

log = logging.getLogger(__name__)


class AbandonedError(BaseException):
    """Ends a load that is no longer wanted. Not an Exception, so that no library takes it for a failure to retry."""


@dataclass(eq=False)
class Holding:
    spec: ShardSpec
    epoch: str
    shard: Shard | None = None
    progress: Progress | None = None
    failure: Failure | None = None
    sequences: int = 0
    address: str = ""
    # A step failed half way, so the cache is not what the steps behind it expect.
    is_spoilt: bool = False

    def report(self) -> ShardReport:
        if self.shard:
            return ShardReport(self.epoch, self.spec, "ready", sequences=self.sequences, address=self.address)
        state: Literal["failed", "loading"] = "failed" if self.failure else "loading"
        return ShardReport(self.epoch, self.spec, state, self.progress, self.failure, address=self.address)


class Holdings:
    """One thread makes every call, except that any may ask for `reports`."""

    def __init__(
        self, load: Callable[[Holding, OnProgress], Shard], sample: Sampler, clock: Callable[[], float]
    ) -> None:
        self._load = load
        self._sample = sample
        self._clock = clock
        self._held: dict[ShardSpec, Holding] = {}
        self._by_epoch: dict[str, Holding] = {}

    def reports(self) -> tuple[ShardReport, ...]:
        return tuple(holding.report() for holding in self._held.values())

    def assign(self, assignment: Assign) -> None:
        """Drop what is not wanted, which makes room for what is, and start each new epoch with an empty cache."""
        held: dict[ShardSpec, Holding] = {}
        for epoch, spec in assignment.shards.items():
            holding = self._held.get(spec)
            # A rank's links serve one epoch only.
            if holding is None or ((holding.failure or spec.ranks > 1) and holding.epoch != epoch):
                holding = Holding(spec, epoch)
            elif holding.epoch != epoch:
                _empty(holding)
                holding.epoch = epoch
            held[spec] = holding
        self._by_epoch = {holding.epoch: holding for holding in held.values()}
        has_room = assignment.keep_others and all(self._held.get(spec) is holding for spec, holding in held.items())
        for spec, holding in self._held.items():
            if spec not in held and has_room and not holding.failure and spec.ranks == 1:
                _empty(holding)
                holding.epoch, held[spec] = "", holding
            elif held.get(spec) is not holding and holding.shard:
                holding.shard.close()
        self._held = held

    def check_wanted(self, holding: Holding) -> None:
        if self._held.get(holding.spec) is not holding:
            raise AbandonedError

    def load_next(self, on_progress: Callable[[Holding], None]) -> bool:
        """Load one missing shard, and say whether there was one. `on_progress` may call any other method."""
        holding = next((h for h in self._held.values() if not h.shard and not h.failure), None)
        if holding is None:
            return False

        def report(progress: Progress) -> None:
            holding.progress = progress
            on_progress(holding)

        layers = f"layers {holding.spec.start}-{holding.spec.end - 1} of {holding.spec.model.source.location}"
        try:
            holding.shard = self._load(holding, report)
            log.info("holding %s", layers)
        except AbandonedError:
            log.info("stopped loading %s", layers)
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            known = error if isinstance(error, ShardctlError) else WorkerError(f"Loading {layers} failed: {error!r}")
            holding.failure = Failure.of(known)
            log.error("%s", known)
        return True

    def run(self, step: Step, payload: Frame) -> tuple[StepDone | StepFailed, bytes | None] | None:
        """Return the answer and its payload. A step of any other epoch, or behind one that failed, gets none."""
        holding = self._by_epoch.get(step.epoch)
        if holding is None or holding.shard is None or holding.is_spoilt:
            return None
        started = self._clock()
        try:
            samples, hidden = run_step(holding.shard, holding.spec, self._sample, step, payload)
        except Exception as error:
            log.error("step %d failed: %r", step.id, error)
            log.debug("the step's traceback", exc_info=True)
            holding.is_spoilt = True
            return StepFailed(step.epoch, step.id, repr(error), isinstance(error, LinkError)), None
        holding.sequences = len(holding.shard.lengths())
        return StepDone(step.epoch, step.id, self._clock() - started, samples), hidden


def _empty(holding: Holding) -> None:
    if holding.shard:
        for handle in list(holding.shard.lengths()):
            holding.shard.free(handle)
    holding.sequences, holding.is_spoilt = 0, False
