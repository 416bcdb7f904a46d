"""A job's progress: a bar on a terminal, plain lines in a log, JSON for a program, and curves for the broker."""

import json
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import msgspec
from msgspec import Struct
from rich.progress import BarColumn, Progress, TextColumn

from shardctl.cli.terminal import say, stderr
from shardctl.shared.protocol.training import MAX_CURVE_POINTS, Curve

_RECENT_STEPS = 20
_LOG_SECONDS = 10.0


class StepReport(Struct, frozen=True, omit_defaults=True):
    """One step, as `--json` prints it."""

    step: int
    loss: float  # the mean over its targets, before its update
    tokens: int  # that passed through the model
    seconds: float
    learning_rate: float
    gradient_norm: float  # before clipping
    validation_loss: float | None = None  # after its update


class TrainingDisplay:
    """Shows each step as it is done."""

    def __init__(self, step: int, steps: int, as_json: bool) -> None:
        self._steps = steps
        self._as_json = as_json
        self._furthest = step
        self._recent: deque[StepReport] = deque(maxlen=_RECENT_STEPS)
        self._logged_at = -math.inf
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(f"step {step:,}/{steps:,}", total=steps, completed=step)

    def __enter__(self) -> Self:
        if stderr.is_terminal and not (self._as_json and sys.stdout.isatty()):  # the lines would tear the bar
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    @property
    def tokens_per_second(self) -> float:
        seconds = sum(report.seconds for report in self._recent)
        return sum(report.tokens for report in self._recent) / seconds if seconds else 0.0

    def show(self, report: StepReport) -> None:
        self._recent.append(report)
        left = (self._steps - report.step) * statistics.fmean(recent.seconds for recent in self._recent)
        text = (
            f"step {report.step:,}/{self._steps:,}  loss {report.loss:.4f}  {self.tokens_per_second:,.0f} tokens/s  "
            f"{timedelta(seconds=round(left))} left"
        )
        self._bar.update(self._task, completed=report.step, description=text)
        is_line_due = not stderr.is_terminal and time.monotonic() - self._logged_at >= _LOG_SECONDS
        if not self._as_json:
            if is_line_due or report.step == self._steps:
                self._logged_at = time.monotonic()
                say(text)
        elif report.step > self._furthest:  # one that is done again after an interruption has had its line
            self._furthest = report.step
            print(json.dumps(msgspec.to_builtins(report)), flush=True)


def thinned(points: Sequence[tuple[int, float]]) -> Curve:
    """Few enough for a status. Each stands for a run of points, with their last step and their mean loss."""
    size = max(math.ceil(len(points) / MAX_CURVE_POINTS), 1)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return tuple((run[-1][0], statistics.fmean(loss for _, loss in run)) for run in runs)
