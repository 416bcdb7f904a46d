"""The answers to a step's tasks, as arrays that the device computes while the host goes on."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.engines.mlx.sampling.adjustments import adjusted, needs_adjusting
from shardctl.worker.engines.mlx.sampling.draw import draw, ranking
from shardctl.worker.engines.mlx.sampling.sums import row_totals
from shardctl.worker.sampling.rules import LARGEST, Pick


class Picks:
    """A `Pick` for each task. Making them starts the device, and only `read` waits for it."""

    def __init__(self, logits: mx.array, tasks: Sequence[SampleTask], earlier: Sequence["Picks"] = ()) -> None:
        """`logits` are float32, with a row for each task. The histories lack the tokens of the `earlier` rounds."""
        self._tasks = tasks
        picked = _choose(logits, tasks, earlier)
        self.tokens = mx.maximum(picked, 0).squeeze(1)  # for the next round, which must have some
        peaks = logits.max(axis=1, keepdims=True)
        totals = row_totals(mx.exp(logits - mx.clip(peaks, -LARGEST, LARGEST)))
        totals = mx.where(mx.isnan(logits).any(axis=1, keepdims=True), math.nan, totals)
        # For each task, its token and then the likeliest; and the peak, the total and then the logits of those tokens.
        self._ids = picked
        if most := max(task.top_logprobs for task in tasks):
            self._ids = mx.concatenate([picked, ranking(logits)[:, :most].astype(mx.int32)], axis=1)
        own_logits = mx.take_along_axis(logits, mx.maximum(self._ids, 0), axis=1)
        self._numbers = mx.concatenate([peaks, totals, own_logits], axis=1)
        mx.async_eval(self.tokens, self._ids, self._numbers)  # type: ignore[no-untyped-call, unused-ignore]

    def read(self) -> list[Sample]:
        """Raises ValueError for the first task whose logits gave no token."""
        samples = []
        for task, ids, numbers in zip(self._tasks, np.array(self._ids), np.array(self._numbers), strict=True):
            token, *top_tokens = ids.tolist()
            peak, total, logit, *top_logits = numbers.tolist()
            top = list(zip(top_tokens, top_logits, strict=True))[: task.top_logprobs]
            samples.append(Pick(token, logit, peak, total, top).answer(task))
        return samples


def _choose(logits: mx.array, tasks: Sequence[SampleTask], earlier: Sequence[Picks]) -> mx.array:
    """A column of tokens."""
    if any(map(needs_adjusting, tasks)):
        rows = list(logits)
        for row, task in enumerate(tasks):
            if needs_adjusting(task):
                rows[row] = adjusted(rows[row], task, [each.tokens[row : row + 1] for each in earlier])
        logits = mx.stack(rows)
    if all(task.given is None for task in tasks):
        return draw(logits, tasks)
    given = mx.array([[-1 if task.given is None else task.given] for task in tasks], mx.int32)
    if all(task.given is not None for task in tasks):
        return given
    return mx.where(given < 0, draw(logits, tasks), given)
