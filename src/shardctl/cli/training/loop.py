"""A job from its first step to its last, across whatever interrupts it."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from shardctl.cli.options import panel
from shardctl.cli.terminal import say
from shardctl.cli.training.batches import examples_of_step
from shardctl.cli.training.dataset import Dataset
from shardctl.cli.training.display import StepReport, TrainingDisplay, thinned
from shardctl.cli.training.output import JobRecord, OutputFolder
from shardctl.cli.training.remote_job import RemoteJob
from shardctl.cli.training.stopping import StopRequest
from shardctl.shared.errors import BrokerError, JobInterruptedError, ShardctlError
from shardctl.shared.protocol.training import TrainingProgress, TrainOn, Update

_MAX_INTERRUPTIONS = 5  # between two checkpoints
_LEAST_CHECKPOINT_SECONDS = 10.0
_MOST_CHECKPOINT_SECONDS = 300.0
_DEFAULT_VALIDATIONS = 10
_REPORT_SECONDS = 0.5

_pace = panel("Checkpoints and validation")


@dataclass(frozen=True)
class PaceOptions:
    """The flags that change nothing that a job learns, and so may differ when it is resumed."""

    checkpoint_every: Annotated[
        int | None, _pace("Steps between checkpoints; by default by time, and by what one costs.", min=1)
    ] = None
    validate_every: Annotated[
        int | None, _pace(f"Steps between validations; by default there are {_DEFAULT_VALIDATIONS}.", min=1)
    ] = None
    max_wait: Annotated[float, _pace("Seconds to wait for the model after losing a worker or the broker.", min=0)] = 600


class TrainingLoop:
    """Takes `record` to its last step. The checkpoint in `output` is all that an interruption leaves of it."""

    def __init__(
        self,
        *,
        job: RemoteJob,
        record: JobRecord,
        data: Dataset,
        validation: Dataset | None,
        output: OutputFolder,
        pace: PaceOptions,
        display: TrainingDisplay,
    ) -> None:
        self._job = job
        self._record = record
        self._data = data
        self._validation = validation
        self._output = output
        self._pace = pace
        self._display = display
        self._stop = StopRequest()
        self._saved_step = record.step
        self._interruptions = 0  # since that step was saved
        self._checkpoint_due_at = math.inf
        self._reported_at = -math.inf

    def run(self) -> None:
        """Raise `KeyboardInterrupt` if the user has stopped it."""
        try:
            self._run_despite_interruptions()
        except KeyboardInterrupt:
            say(f"Stopped. {self._what_is_saved()} To go on, give the same command with --resume.")
            raise
        except (JobInterruptedError, BrokerError) as error:
            how = "To go on, give the same command with --resume."
            raise JobInterruptedError(f"{error} {self._what_is_saved()} {how}") from None

    def _run_despite_interruptions(self) -> None:
        self._job.begin(self._pace.max_wait)
        while True:
            try:
                self._restore()
                self._train_to_the_end()
                return
            except (JobInterruptedError, BrokerError) as error:
                self._go_back(error)
            self._job.begin_again(self._pace.max_wait)

    def _go_back(self, error: ShardctlError) -> None:
        if self._stop.is_made:
            raise KeyboardInterrupt
        self._interruptions += 1
        if self._interruptions >= _MAX_INTERRUPTIONS:
            raise JobInterruptedError(f"The job was interrupted {self._interruptions} times in a row. {error}")
        record = self._record
        say(f"Interrupted after step {record.step:,}. {error} Going on from step {self._saved_step:,}.", "yellow")
        record.step = self._saved_step
        del record.losses[record.step :]
        record.validation_losses = [(step, loss) for step, loss in record.validation_losses if step <= record.step]

    def _restore(self) -> None:
        record = self._record
        if record.step:
            self._job.put_states(self._output.read_states(record))
        else:
            self._output.write_checkpoint(record, ())
        self._checkpoint_due_at = time.monotonic() + _LEAST_CHECKPOINT_SECONDS
        self._report()
        if not record.step and not record.validation_losses:
            self._validate()

    def _train_to_the_end(self) -> None:
        record = self._record
        with self._stop.deferred():
            while record.step < record.steps and not self._stop.is_made:
                self._display.show(self._step())
                if self._is_checkpoint_due():
                    self._save()
                if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
                    self._report()
            if record.step > self._saved_step:
                self._save()
            with suppress(JobInterruptedError, BrokerError):  # all is saved
                self._report()
                self._job.end()
        if record.step < record.steps:
            raise KeyboardInterrupt

    def _step(self) -> StepReport:
        record = self._record
        settings = record.settings
        step = record.step + 1
        started = time.perf_counter()
        indices = self._examples_of(step)
        update = Update(step, settings.learning_rate_at(step, record.steps), settings.weight_decay)
        result = self._job.train(self._data, indices, TrainOn(update, settings.max_gradient_norm))
        seconds = time.perf_counter() - started
        self._check_finite(result.loss, f"The loss at step {step:,}")
        self._check_finite(result.gradient_norm, f"The gradient at step {step:,}")
        record.step = step
        record.losses.append(result.loss)
        every = self._pace.validate_every or math.ceil(record.steps / _DEFAULT_VALIDATIONS)
        return StepReport(
            step=step,
            loss=result.loss,
            tokens=sum(map(self._data.rows_of, indices)),
            seconds=round(seconds, 6),
            learning_rate=update.learning_rate,
            gradient_norm=result.gradient_norm,
            validation_loss=self._validate() if step % every == 0 or step == record.steps else None,
        )

    def _examples_of(self, step: int) -> list[int]:
        settings = self._record.settings
        return examples_of_step(step, min(settings.batch_size, len(self._data)), len(self._data), settings.seed)

    def _validate(self) -> float | None:
        if self._validation is None:
            return None
        step = self._record.step
        loss = self._job.mean_loss(self._validation, range(len(self._validation)))
        self._check_finite(loss, f"The validation loss at step {step:,}")
        self._record.validation_losses.append((step, loss))
        say(f"step {step:,}/{self._record.steps:,}  validation loss {loss:.4f}")
        return loss

    def _is_checkpoint_due(self) -> bool:
        if every := self._pace.checkpoint_every:
            return self._record.step % every == 0
        return time.monotonic() >= self._checkpoint_due_at

    def _save(self) -> None:
        record = self._record
        started = time.monotonic()
        # A step's loss is from before its update, which may be the one that ruined the adapter.
        shortest = min(self._examples_of(record.step), key=self._data.rows_of)
        self._check_finite(self._job.mean_loss(self._data, [shortest]), f"The loss after step {record.step:,}")
        self._output.write_checkpoint(record, self._job.get_states())
        self._saved_step = record.step
        self._interruptions = 0
        self._output.write_adapter(record)
        now = time.monotonic()
        self._checkpoint_due_at = now + _checkpoint_interval(now - started)

    def _report(self) -> None:
        record = self._record
        progress = TrainingProgress(
            step=record.step,
            steps=record.steps,
            tokens_per_second=round(self._display.tokens_per_second, 1),
            losses=thinned(list(enumerate(record.losses, 1))),
            validation_losses=thinned(record.validation_losses),
        )
        self._job.report(progress)
        self._reported_at = time.monotonic()

    def _check_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise ShardctlError(
                f"{what} is not finite ({value}), so the job has stopped. {self._what_is_saved()} Start again with a "
                "lower --learning-rate."
            )

    def _what_is_saved(self) -> str:
        if not self._saved_step:
            return "No step has been saved."
        return f"{self._output.path} holds the checkpoint and the adapter of step {self._saved_step:,}."


def _checkpoint_interval(cost: float) -> float:
    """Checkpoints take 2% of the time, or up to 10% if that would leave much to lose."""
    return max(min(50 * cost, _MOST_CHECKPOINT_SECONDS), 10 * cost, _LEAST_CHECKPOINT_SECONDS)
