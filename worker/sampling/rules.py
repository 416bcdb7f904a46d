"""What every sampler takes from a task in the same way, wherever it computes. It needs no compiler."""

import hashlib
import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import SampleTask

LARGEST = float(np.finfo(np.float32).max)
SMALLEST = float(np.finfo(np.float32).smallest_normal)
RULED_OUT = -1  # what a device picks if no token may be drawn


def noise_keys(task: SampleTask) -> tuple[int, ...]:
    """The two signed words that, with a token's id, decide its noise."""
    key = struct.pack("<qq", task.sampling.seed, task.position)
    return struct.unpack("<ii", hashlib.blake2b(key, digest_size=8).digest())


def as_factor(number: float) -> float:
    """The nearest positive number that float32 can multiply by."""
    return min(max(number, SMALLEST), LARGEST)


def biases_of(task: SampleTask) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The biased tokens, each once, and their biases. Only one that rules a token out is infinite."""
    by_token = dict(task.sampling.logit_bias)
    biases = np.array(list(by_token.values()), np.float64)
    return np.array(list(by_token), np.int32), saturated(biases).astype(np.float32)


def saturated(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Within the range of float32, so that only what was ruled out is infinite."""
    return np.where(values == -math.inf, values, values.clip(-LARGEST, LARGEST))


def penalty_starts(task: SampleTask, length: int) -> tuple[int, int]:
    """In a history of that length, the first position that the repetition penalty sees, and that the others count."""
    window = task.sampling.penalty_window
    if window is None:
        return 0, task.prompt_length
    start = max(length - window, 0)
    return start, start


def check_tokens(task: SampleTask, vocabulary: int) -> None:
    """Raise if the task names a token that the model does not have."""
    named = [token for token, _ in task.sampling.logit_bias] if task.given is None else [task.given]
    for token in named:
        if not 0 <= token < vocabulary:
            raise ValueError(f"The token id {token} is outside the vocabulary of {vocabulary}.")


def check_peak(task: SampleTask, peak: float) -> None:
    """Raise unless the logits are a distribution. `peak` is the highest of them, or NaN if any is."""
    if math.isnan(peak):
        raise ValueError(f"The logits for position {task.position} contain NaN.")
    if math.isinf(peak):
        fault = "are all -inf" if peak < 0 else "contain +inf"
        raise ValueError(f"The logits for position {task.position} {fault}.")


def all_ruled_out(task: SampleTask) -> ValueError:
    return ValueError(f"Every token is ruled out at position {task.position}.")


class Pick(NamedTuple):
    """What a device reports of one task. Its logits are the model's own, without bias or penalty."""

    token: int  # or `RULED_OUT`
    logit: float
    peak: float  # the highest logit
    total: float  # of exp(logit - peak) over the vocabulary
    top: Iterable[tuple[int, float]]  # tokens with their logits, best first

    def answer(self, task: SampleTask) -> Sample:
        """Raises ValueError if the logits were no distribution, or left nothing to draw."""
        check_peak(task, math.nan if math.isnan(self.total) else self.peak)
        if self.token == RULED_OUT:
            raise all_ruled_out(task)
        log_total = math.log(self.total)
        top = tuple((token, logit - self.peak - log_total) for token, logit in self.top)
        return Sample(self.token, self.logit - self.peak - log_total, top)
