"""The shards that a worker holds, brought in line with those that the broker wants."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from shardctl.shared.errors import Failure, LinkError, ShardctlError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Assign, ShardReport, StageTask, Step, StepDone, StepFailed, TaskDone
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.core.sequences import SequenceLog
from shardctl.worker.core.shard import LoadedShard, Shard, StepOutputs, TileEncoder
from shardctl.worker.core.stage import run_step
from shardctl.worker.core.trainer import StartTrainer, TrainingSlot

log = logging.getLogger(__name__)

# Loads the shard of a slot, reporting its progress.
LoadShard = Callable[["ShardSlot", OnProgress], LoadedShard]


class LoadCancelledError(BaseException):
    """The end of a load that is no longer wanted. It is no Exception, so that no library retries after it."""


class StepReply(NamedTuple):
    """What goes back to the broker after a step or a task."""

    message: StepDone | StepFailed | TaskDone
    payload: bytes | None


class ShardSlot:
    """One shard that the broker has assigned, from the start of its loading until it is dropped."""

    def __init__(self, spec: ShardSpec, epoch: str) -> None:
        self.spec = spec
        self.epoch = epoch  # of the pipeline that it serves; empty while it is only kept for later
        self.progress: Progress | None = None
        self.failure: Failure | None = None  # of its loading
        self._shard: Shard | None = None
        self._tower: TileEncoder | None = None
        self._start_trainer: StartTrainer | None = None
        self._training = TrainingSlot(None)
        self._log = SequenceLog()
        self._sequences = 0  # counted after each step, since the thread that reports may not call the shard
        self._address = ""  # where it waits for the other ranks of its stage
        self._is_corrupt = False  # a step failed half way, so the cache is not what the steps behind it expect

    @property
    def is_loading(self) -> bool:
        return self._shard is None and self.failure is None

    def report(self) -> ShardReport:
        if self._shard:
            return ShardReport(self.epoch, self.spec, "ready", sequences=self._sequences, address=self._address)
        if self.failure:
            return ShardReport(self.epoch, self.spec, "failed", self.progress, self.failure, address=self._address)
        return ShardReport(self.epoch, self.spec, "loading", self.progress, address=self._address)

    def announce(self, address: str) -> None:
        """Tell the other ranks, through the next report, where this one listens."""
        self._address = address

    def load(self, load_shard: LoadShard, on_progress: Callable[["ShardSlot"], None]) -> None:
        def report(progress: Progress) -> None:
            self.progress = progress
            on_progress(self)

        layers = f"layers {self.spec.start}-{self.spec.end - 1} of {self.spec.model.source.location}"
        try:
            loaded = load_shard(self, report)
            self._tower = loaded.tower
            self._start_trainer = loaded.start_trainer
            self._training = TrainingSlot(loaded.start_trainer)
            self._shard = loaded.shard
            log.info("holding %s", layers)
        except LoadCancelledError:
            log.info("stopped loading %s", layers)
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            known = error if isinstance(error, ShardctlError) else WorkerError(f"Loading {layers} failed: {error!r}")
            self.failure = Failure.of(known)
            log.error("%s", known)

    def begin_epoch(self, epoch: str) -> None:
        """The weights stay, and the KV cache is emptied. Any training job is over."""
        self._training.close()
        self._training = TrainingSlot(self._start_trainer)
        if self._shard:
            for handle in list(self._shard.lengths()):
                self._shard.free(handle)
        self._log = SequenceLog()
        self._sequences = 0
        self._is_corrupt = False
        self.epoch = epoch

    def run(self, step: Step, payload: Frame, clock: Callable[[], float]) -> StepReply | None:
        """A step behind one that failed gets no reply."""
        if self._shard is None or self._is_corrupt:
            return None
        started = clock()
        try:
            if step.tile and self._tower:
                outputs = StepOutputs(hidden=self._tower.encode(step.tile))
            else:
                outputs = run_step(self._shard, self.spec, self._log, step, payload)
        except Exception as error:
            log.error("step %d failed: %r", step.id, error)
            log.debug("the step's traceback", exc_info=True)
            self._is_corrupt = True
            return StepReply(StepFailed(step.epoch, step.id, repr(error), is_link=isinstance(error, LinkError)), None)
        self._sequences = len(self._shard.lengths())
        hidden = b"" if outputs.hidden is None else outputs.hidden.tobytes()
        return StepReply(StepDone(step.epoch, step.id, clock() - started, tuple(outputs.samples)), hidden)

    def run_task(self, task: StageTask, payload: Frame, pause: Callable[[], None]) -> StepReply | None:
        answer = self._training.run(task, payload, pause)
        return StepReply(*answer) if answer else None

    def close(self) -> None:
        self._training.close()
        if self._shard:
            self._shard.close()
        if self._tower:
            self._tower.close()


class ShardSlots:
    """All the shards of one worker. One thread makes every call, except that any may ask for `reports`."""

    def __init__(self, load_shard: LoadShard, clock: Callable[[], float]) -> None:
        self._load_shard = load_shard
        self._clock = clock
        self._by_spec: dict[ShardSpec, ShardSlot] = {}
        self._by_epoch: dict[str, ShardSlot] = {}

    def reports(self) -> tuple[ShardReport, ...]:
        return tuple(slot.report() for slot in self._by_spec.values())

    def assign(self, assignment: Assign) -> None:
        """Drop what is not wanted, which makes room for what is, and start each new epoch with an empty cache."""
        slots = {spec: self._slot_for(spec, epoch) for epoch, spec in assignment.shards.items()}
        self._by_epoch = {slot.epoch: slot for slot in slots.values()}
        has_nothing_to_load = all(self._by_spec.get(spec) is slot for spec, slot in slots.items())
        may_keep_others = assignment.keep_others and has_nothing_to_load
        for spec, slot in self._by_spec.items():
            if spec not in slots and may_keep_others and _is_reusable(slot):
                slot.begin_epoch("")
                slots[spec] = slot
            elif slots.get(spec) is not slot:
                slot.close()
        self._by_spec = slots

    def check_wanted(self, slot: ShardSlot) -> None:
        if self._by_spec.get(slot.spec) is not slot:
            raise LoadCancelledError

    def load_next(self, on_progress: Callable[[ShardSlot], None]) -> bool:
        """Load one missing shard, and say whether there was one. `on_progress` may call any other method."""
        slot = next((slot for slot in self._by_spec.values() if slot.is_loading), None)
        if slot:
            slot.load(self._load_shard, on_progress)
        return slot is not None

    def run(self, step: Step, payload: Frame) -> StepReply | None:
        """A step of any other epoch gets no reply."""
        slot = self._by_epoch.get(step.epoch)
        return slot.run(step, payload, self._clock) if slot else None

    def run_task(self, task: StageTask, payload: Frame, pause: Callable[[], None]) -> StepReply | None:
        """Likewise. `pause` may call any other method."""
        slot = self._by_epoch.get(task.epoch)
        return slot.run_task(task, payload, pause) if slot else None

    def _slot_for(self, spec: ShardSpec, epoch: str) -> ShardSlot:
        slot = self._by_spec.get(spec)
        if slot and slot.epoch == epoch:
            return slot
        if slot and _is_reusable(slot):
            slot.begin_epoch(epoch)
            return slot
        return ShardSlot(spec, epoch)


def _is_reusable(slot: ShardSlot) -> bool:
    """Whether it can serve another epoch. A rank's links serve only one."""
    return slot.failure is None and slot.spec.ranks == 1
