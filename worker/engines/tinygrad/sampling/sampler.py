"""The sampler as the host sees it: its memory on the device, the tasks that go there, and the results that return."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.options import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import MAX_ROUNDS_IN_A_ROW, SampleTask
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.language import INT, Array
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES, Packet, allocate, read, write
from shardctl.worker.engines.tinygrad.sampling.extras import ExtrasWriter, most_extra_words
from shardctl.worker.engines.tinygrad.sampling.layout import RESULT, SETTINGS, DeviceTasks
from shardctl.worker.engines.tinygrad.sampling.pick import pick_tokens
from shardctl.worker.engines.tinygrad.sampling.summary import summarise
from shardctl.worker.sampling.rules import Pick, as_factor, noise_keys

_TOP_ENTRY = struct.Struct("<if")


class Round(NamedTuple):
    """Tasks that have been given to the device."""

    tasks: Sequence[SampleTask]
    places: Sequence[int]  # of each task's result
    end: int  # of the last result

    @property
    def tokens(self) -> NDArray[np.int32]:
        """Stand-ins for the tokens that it samples, which `DeviceSampler.look_up` replaces on the device."""
        return ~np.array(self.places, np.int32)


class DeviceSampler:
    """The sampler of one shard. Each of its programs has a `TaskTable`, and they share the rest."""

    def __init__(self, device: str, vocabulary: int, rows: int, context: int) -> None:
        """For steps that sample up to so many rows, of sequences of up to `context` tokens."""
        self._vocabulary = vocabulary
        self._context = context
        self._extras = allocate(device, INT, most_extra_words(vocabulary, rows, context))
        self._results = allocate(device, INT, MAX_ROUNDS_IN_A_ROW * rows * _result_words(MAX_TOP_LOGPROBS))
        write(self._extras, ExtrasWriter(vocabulary).words()[: self._extras.size])

    def look_up(self, tokens: Array) -> None:
        """Launch the kernel that replaces the stand-ins among a step's tokens."""
        _look_up_tokens(tokens, self._results)

    def sample(self, logits: Array, table: Array) -> None:
        tasks = DeviceTasks(table, self._extras, self._results)
        pick_tokens(tasks, logits, summarise(logits, tasks))

    def check(self, task: SampleTask) -> None:
        """Raise if the task is larger than any request may be, since there is no room for it."""
        for name, count, most in (
            ("top logprobs", task.top_logprobs, MAX_TOP_LOGPROBS),
            ("biased tokens", len(task.sampling.logit_bias), MAX_BIASED_TOKENS),
            ("tokens of history", len(task.history) // WORD_BYTES, self._context),
        ):
            if count > most:
                raise ValueError(f"A sample may have {most} {name}, not {count}.")

    def prepare(self, tasks: Sequence[SampleTask], earlier: Sequence[Round]) -> tuple[Round, NDArray[np.int32]]:
        """Upload what extras the tasks have, and return their round and their settings."""
        if len(earlier) >= MAX_ROUNDS_IN_A_ROW:
            raise ValueError(f"A shard runs {MAX_ROUNDS_IN_A_ROW} rounds in a row at most.")
        extras = ExtrasWriter(self._vocabulary)
        end = earlier[-1].end if earlier else 0
        places = []
        rows = []
        for index, task in enumerate(tasks):
            places.append(end)
            rows.append(self._settings(task, end, extras.add(task, [each.places[index] for each in earlier])))
            end += _result_words(self._top_count(task))
        if not extras.is_empty:
            write(self._extras, extras.words()[: self._extras.size])
        return Round(tasks, places, end), np.frombuffer(b"".join(rows), np.int32)

    def read(self, rounds: Sequence[Round]) -> list[Sample]:
        """With one download. Raises ValueError for the first task whose logits gave no token."""
        results = read(self._results, rounds[-1].end).tobytes()
        samples = []
        for each in rounds:
            for task, place in zip(each.tasks, each.places, strict=True):
                result = results[place * WORD_BYTES : (place + _result_words(self._top_count(task))) * WORD_BYTES]
                token, logit, peak, total = RESULT.unpack_from(result)
                top = _TOP_ENTRY.iter_unpack(result[RESULT.size :])
                samples.append(Pick(token, logit, peak, total, top).answer(task))
        return samples

    def _settings(self, task: SampleTask, result: int, extras: int) -> bytes:
        sampling = task.sampling
        if sampling.temperature == 0:
            return SETTINGS.pack(0, 0, 0.0, 0, 1.0, 0.0, result, extras)
        scale = as_factor(math.log2(math.e) / sampling.temperature)
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocabulary else 0
        top_p = min(sampling.top_p, 1)
        min_p = min(sampling.min_p, 1)
        return SETTINGS.pack(*noise_keys(task), scale, top_k, top_p, min_p, result, extras)

    def _top_count(self, task: SampleTask) -> int:
        return min(task.top_logprobs, self._vocabulary)


class TaskTable:
    """The settings of one program's tasks. If it is the last thing in its packet, only its rows in use are sent."""

    def __init__(self, sampler: DeviceSampler, packet: Packet, rows: int) -> None:
        self._sampler = sampler
        self._packet = packet
        self._count = packet.reserve(INT, 1)
        self._settings = packet.reserve(INT, rows, SETTINGS.size // WORD_BYTES, count=self._count)

    def sample(self, logits: Array) -> None:
        """Launch the kernels that answer each task from its row of the logits."""
        self._sampler.sample(logits, self._settings)

    def fill(self, tasks: Sequence[SampleTask], earlier: Sequence[Round]) -> Round:
        """It leaves the packet to be sent."""
        started, settings = self._sampler.prepare(tasks, earlier)
        self._packet.set(self._count, len(tasks))
        self._packet.set(self._settings, settings)
        return started


def _result_words(top_count: int) -> int:
    return (RESULT.size + top_count * _TOP_ENTRY.size) // WORD_BYTES


@k.kernel
def _look_up_tokens(tokens: Array, results: Array) -> None:
    """After a round that gave no token, any will do: reading that round raises."""
    k.grid(1, threads=64)
    for row in k.spread(tokens.rows_in_use()):
        token = tokens[row]
        with k.when(token < 0):
            tokens[row] = k.maximum(results[~token], 0)
