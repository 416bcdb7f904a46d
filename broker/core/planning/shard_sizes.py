"""The memory and the work of any range of a model's layers, in constant time."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Self

from msgspec.structs import replace

from shardctl.shared.models.spec import ShardSpec

_TYPICAL_CONTEXT_TOKENS = 256


class Workload(NamedTuple):
    """The size of a step."""

    rows: float
    sampled: float  # the rows that pass through the head
    context: float  # the cached tokens that all rows read together

    @classmethod
    def of_streams(cls, streams: float) -> Self:
        return cls(rows=streams, sampled=streams, context=_TYPICAL_CONTEXT_TOKENS * streams)


class Work(NamedTuple):
    """What a step asks of a machine."""

    bytes_read: float
    multiply_adds: float


class ShardSizes:
    """The sizes of one rank's shards, whichever layers they have. Lists are running totals: layers 0 to `end`."""

    def __init__(self, whole: ShardSpec) -> None:
        layers = whole.layer_sizes
        held = (layer.weights + whole.cache_bytes(layer) for layer in layers)
        self.layer_count = len(layers)
        self.memory_up_to = [0, *accumulate(held)]
        self._multiply_adds_up_to = [0, *accumulate(layer.multiply_adds for layer in layers)]
        # By the share of them that one token reads.
        self._weights_up_to = _totals_by_key([dict(layer.read) for layer in layers])
        # By the most tokens of a sequence for which it is read.
        self._state_up_to = _totals_by_key([{layer.seen_window or math.inf: layer.state_per_token} for layer in layers])
        self._fixed_state_up_to = [0, *accumulate(layer.state_per_sequence for layer in layers)]
        self._head_bytes = whole.head_bytes
        self._head_weights = whole.table_weights if whole.has_head else 0
        # A window that saves no memory changes a layer's cost too little to plan by.
        self.are_layers_equal = len({layer._replace(seen_window=None) for layer in layers}) == 1
        # What a shard takes beside its layers, by whether it is first and whether it is last.
        self.base_memory = {
            (False, False): replace(whole, start=-1, end=-1).memory_bytes,  # no layers, at neither end
            (True, False): replace(whole, end=0).memory_bytes,
            (False, True): replace(whole, start=whole.end).memory_bytes,
            (True, True): whole.memory_bytes - self.memory_up_to[-1],
        }

    def memory(self, start: int, end: int) -> int:
        return self.base_memory[start == 0, end == self.layer_count] + self.memory_up_to[end] - self.memory_up_to[start]

    def layers_work(self, start: int, end: int, workload: Workload) -> Work:
        sequences = max(workload.sampled, 1)  # a chunk of a prompt samples nothing
        bytes_read = (self._fixed_state_up_to[end] - self._fixed_state_up_to[start]) * sequences
        for share, up_to in self._weights_up_to.items():
            chosen_by_any_row = 1 - (1 - share) ** workload.rows
            bytes_read += (up_to[end] - up_to[start]) * chosen_by_any_row
        for window, up_to in self._state_up_to.items():
            bytes_read += (up_to[end] - up_to[start]) * min(workload.context, window * sequences)
        return Work(bytes_read, (self._multiply_adds_up_to[end] - self._multiply_adds_up_to[start]) * workload.rows)

    def head_work(self, workload: Workload) -> Work:
        if not workload.sampled:
            return Work(0, 0)
        return Work(self._head_bytes, self._head_weights * workload.sampled)

    def work(self, start: int, end: int, workload: Workload) -> Work:
        """With the head, if the layers are the last."""
        layers = self.layers_work(start, end, workload)
        head = self.head_work(workload) if end == self.layer_count else Work(0, 0)
        return Work(layers.bytes_read + head.bytes_read, layers.multiply_adds + head.multiply_adds)


def _totals_by_key(layers: Sequence[Mapping[float, int]]) -> dict[float, list[int]]:
    keys = dict.fromkeys(key for layer in layers for key in layer)
    return {key: [0, *accumulate(layer.get(key, 0) for layer in layers)] for key in keys}


def sizes_of(spec: ShardSpec) -> ShardSizes:
    """Of shards like this one."""
    return _sizes_of_whole(replace(spec, start=0, end=spec.model.architecture.layer_count))


_sizes_of_whole = lru_cache(maxsize=256)(ShardSizes)
