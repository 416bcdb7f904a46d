"""The words in which the host and the sampler's kernels tell each other about tasks and their results."""

import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shardctl.worker.engines.tinygrad.language import FLOAT, INT, Array, Index, Value

_Fields = TypeVar("_Fields")


class Settings(NamedTuple):
    """What every task has. It travels in the step's packet."""

    first_key: Value
    second_key: Value
    scale: Value  # a token weighs 2 ** ((logit - peak) * scale); it is 0 for a greedy task
    top_k: Value  # 0 if it is off
    top_p: Value
    min_p: Value
    result: Value  # where its `Result` goes, among the results
    extras: Value  # where its `Extras` are, among the extras


class Extras(NamedTuple):
    """What few tasks have. The others share the one at place 0. Its lists lie among the extras too."""

    given: Value  # or -1
    top_logprobs: Value
    mask: Value  # the place of its words, or 0
    biases: Value  # the place of pairs of a token and its bias
    bias_count: Value
    repeats: Value  # the place of pairs of a token in the history and how often it counts, with no token twice
    repeat_count: Value
    pending_count: Value  # of further such pairs, which name the place of an earlier round's `Result` for a token
    repetition_penalty: Value
    inverse_repetition_penalty: Value
    presence_penalty: Value
    frequency_penalty: Value


class Result(NamedTuple):
    """The numbers of a `Pick`. A pair of a token and its logit follows for each of the top logprobs."""

    token: Value
    logit: Value
    peak: Value
    total: Value


# The same three as the host packs them, with a letter for each field.
SETTINGS = struct.Struct("iififfii")
EXTRAS = struct.Struct("iiiiiiiiffff")
RESULT = struct.Struct("ifff")


class DeviceTasks(NamedTuple):
    """The tasks of a step, as kernels read them."""

    settings: Array  # a row for each task
    extras: Array
    results: Array  # of this round and of those before it

    def settings_of(self, row: Value) -> Settings:
        return _fields(Settings, SETTINGS, self.settings.at(row), 0)

    def extras_of(self, settings: Settings) -> Extras:
        return _fields(Extras, EXTRAS, self.extras, settings.extras)

    def set_result(self, settings: Settings, result: Result) -> None:
        for index, value in enumerate(result):
            self.results.viewed_as(value.dtype)[settings.result + index] = value

    def set_top(self, settings: Settings, rank: Value, token: Value, logit: Value) -> None:
        place = settings.result + len(Result._fields) + 2 * rank
        self.results[place] = token
        self.results.viewed_as(FLOAT)[place + 1] = logit


def _fields(kind: Callable[..., _Fields], packing: struct.Struct, words: Array, start: Index) -> _Fields:
    types = [FLOAT if letter == "f" else INT for letter in packing.format]
    return kind(*(words.viewed_as(dtype)[start + index] for index, dtype in enumerate(types)))
