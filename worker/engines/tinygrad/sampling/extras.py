"""The upload that only some steps need: given tokens, counts of top logprobs, masks, biases and histories."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.options import MAX_BIASED_TOKENS
from shardctl.worker.core.shard import MAX_ROUNDS_IN_A_ROW, SampleTask
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES
from shardctl.worker.engines.tinygrad.sampling.layout import EXTRAS
from shardctl.worker.engines.tinygrad.sampling.summary import padded
from shardctl.worker.sampling.rules import LARGEST, as_factor, biases_of, penalty_starts

_NO_EXTRAS = EXTRAS.pack(-1, 0, 0, 0, 0, 0, 0, 0, 1.0, 1.0, 0.0, 0.0)
_NO_PAIRS = np.empty((0, 2), np.int32)


def most_extra_words(vocabulary: int, rows: int, context: int) -> int:
    pairs = min(MAX_BIASED_TOKENS, vocabulary) + min(context, vocabulary) + MAX_ROUNDS_IN_A_ROW
    return (1 + rows) * EXTRAS.size // WORD_BYTES + rows * (padded(vocabulary) // 32 + 2 * pairs)


class ExtrasWriter:
    """The extras of one step, while they are put together."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._content = bytearray(_NO_EXTRAS)

    @property
    def is_empty(self) -> bool:
        return len(self._content) == len(_NO_EXTRAS)

    def words(self) -> NDArray[np.int32]:
        """Padded to a power of two, because tinygrad pins and keeps a buffer of the host's for each size of upload."""
        size = 1 << (len(self._content) - 1).bit_length()
        return np.frombuffer(self._content.ljust(size, b"\0"), np.int32)

    def add(self, task: SampleTask, pending: Sequence[int]) -> int:
        """Return the place of the task's `Extras`. `pending` are the places of the results that its history lacks."""
        sampling = task.sampling
        top_count = min(task.top_logprobs, self._vocabulary)
        if task.given is not None:
            return self._append(EXTRAS.pack(task.given, top_count, *EXTRAS.unpack(_NO_EXTRAS)[2:]))
        if not (top_count or task.mask or sampling.logit_bias or sampling.needs_history):
            return 0
        mask_bytes = padded(self._vocabulary) // 8
        tokens, biases = biases_of(task)
        known, unknown = self._repeats(task, pending) if sampling.needs_history else (_NO_PAIRS, _NO_PAIRS)
        extras = EXTRAS.pack(
            -1,
            top_count,
            self._append(task.mask[:mask_bytes].ljust(mask_bytes, b"\0")) if task.mask else 0,
            self._append(np.column_stack((tokens, biases.view(np.int32))).tobytes()),
            len(tokens),
            self._append(known.tobytes() + unknown.tobytes()),
            len(known),
            len(unknown),
            as_factor(sampling.repetition_penalty),
            as_factor(1 / sampling.repetition_penalty),
            _finite(sampling.presence_penalty),
            _finite(sampling.frequency_penalty),
        )
        return self._append(extras)

    def _repeats(self, task: SampleTask, pending: Sequence[int]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The pairs for the tokens of the history that the host knows, and those for the pending ones."""
        history = np.frombuffer(task.history, "<i4")
        first_seen, first_counted = penalty_starts(task, len(history) + len(pending))
        seen, places = np.unique(history[first_seen:], return_inverse=True)
        counts = np.bincount(places[first_counted - first_seen :], minlength=len(seen))
        known = np.column_stack((seen, counts))[(seen >= 0) & (seen < self._vocabulary)]
        unknown = [
            (place, position >= first_counted)
            for position, place in enumerate(pending, len(history))
            if position >= first_seen
        ]
        return known.astype(np.int32), np.array(unknown, np.int32)

    def _append(self, content: bytes) -> int:
        place = len(self._content) // WORD_BYTES
        self._content += content
        return place


def _finite(number: float) -> float:
    return min(max(number, -LARGEST), LARGEST)
