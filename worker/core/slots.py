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
class ShardSlot:
    spec: ShardSpec
    epoch: str
    shard: Shard | None = None
    progress: Progress | None = None
    failure: Failure | None = None
    sequences: int = 0
    address: str = ""
    # A step failed half way, so the cache is not what the steps behind it expect.
    is_corrupt: bool = False

    def report(self) -> ShardReport:
        if self.shard:
            return ShardReport(self.epoch, self.spec, "ready", sequences=self.sequences, address=self.address)
        state: Literal["failed", "loading"] = "failed" if self.failure else "loading"
        return ShardReport(self.epoch, self.spec, state, self.progress, self.failure, address=self.address)


class ShardSlots:
    """One thread makes every call, except that any may ask for `reports`."""

    def __init__(
        self, load: Callable[[ShardSlot, OnProgress], Shard], sample: Sampler, clock: Callable[[], float]
    ) -> None:
        self._load = load
        self._sample = sample
        self._clock = clock
        self._held: dict[ShardSpec, ShardSlot] = {}
        self._by_epoch: dict[str, ShardSlot] = {}

    def reports(self) -> tuple[ShardReport, ...]:
        return tuple(slot.report() for slot in self._held.values())

    def assign(self, assignment: Assign) -> None:
        """Drop what is not wanted, which makes room for what is, and start each new epoch with an empty cache."""
        held: dict[ShardSpec, ShardSlot] = {}
        for epoch, spec in assignment.shards.items():
            slot = self._held.get(spec)
            # A rank's links serve one epoch only.
            if slot is None or ((slot.failure or spec.ranks > 1) and slot.epoch != epoch):
                slot = ShardSlot(spec, epoch)
            elif slot.epoch != epoch:
                _empty(slot)
                slot.epoch = epoch
            held[spec] = slot
        self._by_epoch = {slot.epoch: slot for slot in held.values()}
        has_room = assignment.keep_others and all(self._held.get(spec) is slot for spec, slot in held.items())
        for spec, slot in self._held.items():
            if spec not in held and has_room and not slot.failure and spec.ranks == 1:
                _empty(slot)
                slot.epoch, held[spec] = "", slot
            elif held.get(spec) is not slot and slot.shard:
                slot.shard.close()
        self._held = held

    def check_wanted(self, slot: ShardSlot) -> None:
        if self._held.get(slot.spec) is not slot:
            raise AbandonedError

    def load_next(self, on_progress: Callable[[ShardSlot], None]) -> bool:
        """Load one missing shard, and say whether there was one. `on_progress` may call any other method."""
        slot = next((h for h in self._held.values() if not h.shard and not h.failure), None)
        if slot is None:
            return False

        def report(progress: Progress) -> None:
            slot.progress = progress
            on_progress(slot)

        layers = f"layers {slot.spec.start}-{slot.spec.end - 1} of {slot.spec.model.source.location}"
        try:
            slot.shard = self._load(slot, report)
            log.info("holding %s", layers)
        except AbandonedError:
            log.info("stopped loading %s", layers)
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            known = error if isinstance(error, ShardctlError) else WorkerError(f"Loading {layers} failed: {error!r}")
            slot.failure = Failure.of(known)
            log.error("%s", known)
        return True

    def run(self, step: Step, payload: Frame) -> tuple[StepDone | StepFailed, bytes | None] | None:
        """Return the answer and its payload. A step of any other epoch, or behind one that failed, gets none."""
        slot = self._by_epoch.get(step.epoch)
        if slot is None or slot.shard is None or slot.is_corrupt:
            return None
        started = self._clock()
        try:
            samples, hidden = run_step(slot.shard, slot.spec, self._sample, step, payload)
        except Exception as error:
            log.error("step %d failed: %r", step.id, error)
            log.debug("the step's traceback", exc_info=True)
            slot.is_corrupt = True
            return StepFailed(step.epoch, step.id, repr(error), isinstance(error, LinkError)), None
        slot.sequences = len(slot.shard.lengths())
        return StepDone(step.epoch, step.id, self._clock() - started, samples), hidden


def _empty(slot: ShardSlot) -> None:
    if slot.shard:
        for handle in list(slot.shard.lengths()):
            slot.shard.free(handle)
    slot.sequences, slot.is_corrupt = 0, False
