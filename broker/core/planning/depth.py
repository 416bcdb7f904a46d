"""How far to speculate: the windows of drafts that are expected to make a stream fastest."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from shardctl.broker.core.planning.step_times import StepTimes

# The most drafts that an answer has at once.
HORIZON = 32
MAX_WINDOW_ROWS = 16
_WINDOW_ROWS = (1, 2, 4, 6, 8, 12, MAX_WINDOW_ROWS)  # kernels work in tiles, so odd sizes save nothing
# Drafts must promise this much, since the times are only predicted.
_WORTH_TRYING = 1.04
# What a window that goes stale takes from the others, where stages share a machine's memory.
_CONTENTION = 0.2


class Depth(NamedTuple):
    """A way to speculate. The default is not to."""

    rows: int = 1  # of a window
    windows: int = 1  # of one stream, in flight at once
    speed: float = 0.0  # expected, in tokens a second of that stream

    @property
    def drafts(self) -> int:
        """How many fill the windows. The first row is a real token."""
        return self.rows * self.windows - 1


class DraftCost(NamedTuple):
    """What it takes to have a draft model propose."""

    times: StepTimes  # of its one stage
    ready: int  # how many drafts there are already


def best_depth(times: StepTimes, streams: int, chances: Sequence[float], cost: DraftCost | None = None) -> Depth:
    """`chances` says how likely each draft is, if those before it are right. All `streams` are taken to do the same."""
    survival = _survival(chances)
    most_windows = (times.stage_count + 1) // streams or 1
    plain = Depth(speed=_speed(times, streams, [1.0], Depth(), None))
    candidates = [
        Depth(rows, windows)
        for rows in _WINDOW_ROWS
        for windows in range(1, most_windows + 1)
        if rows * windows > 1 and rows * (windows - 1) < len(survival) and rows <= len(survival) + 1
    ]
    rated = [depth._replace(speed=_speed(times, streams, survival, depth, cost)) for depth in candidates]
    best = max(rated, key=lambda depth: depth.speed, default=plain)
    return best if best.speed > _WORTH_TRYING * plain.speed else plain


def rate(times: StepTimes, streams: int, chances: Sequence[float], cost: DraftCost | None, depth: Depth) -> Depth:
    """That depth, with its speed."""
    return depth._replace(speed=_speed(times, streams, _survival(chances), depth, cost))


def _survival(chances: Sequence[float]) -> list[float]:
    """The chance that each row is of use."""
    return [1.0, *accumulate(chances, mul)]


def _speed(times: StepTimes, streams: int, survival: list[float], depth: Depth, cost: DraftCost | None) -> float:
    """The tokens of a run of right guesses, over its seconds. A run ends with the token that corrects a wrong one."""
    streams_in_a_step = math.ceil(streams / times.stage_count)
    stages = times.of_streams(streams_in_a_step, depth.rows)
    busy = dict(zip(times.workers, stages, strict=True))  # each worker's seconds for a window
    first_window = later_window = sum(stages) + times.link_seconds
    if cost:
        (draft_seconds,) = cost.times.of_streams(streams_in_a_step)
        # A window that waits for the one before it gets its first token from that.
        drafts = depth.rows if depth.windows > 1 else depth.rows - 1
        later_window += cost.times.link_seconds + drafts * draft_seconds
        if (missing := depth.rows - 1 - cost.ready) > 0:
            first_window += cost.times.link_seconds + missing * draft_seconds
        (worker,) = cost.times.workers
        busy[worker] = busy.get(worker, 0.0) + drafts * draft_seconds
    # The busiest worker sets the pace, and has a step of every group of streams in between.
    pace = max(busy.values()) * min(streams, times.stage_count)
    seconds = max(first_window, pace)
    seconds += max(later_window / depth.windows, pace) * sum(survival[depth.rows :: depth.rows])
    if depth.windows > 1:  # the next run waits for the stale windows of this one
        seconds += max(depth.windows * pace - later_window, 0) + _CONTENTION * (depth.windows - 1) * pace
    return sum(survival) / seconds
