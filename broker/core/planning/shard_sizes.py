"""The memory and the work of any range of a model's layers, in constant time."""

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
        self._read_up_to = [0, *accumulate(layer.read_per_token for layer in layers)]
        self._state_up_to = [0, *accumulate(layer.state_per_token for layer in layers)]
        self._fixed_state_up_to = [0, *accumulate(layer.state_per_sequence for layer in layers)]
        self._head_bytes = whole.head_bytes
        self._bytes_per_weight = whole.model.footprint.bytes_per_weight
        self.are_layers_equal = len(set(layers)) == 1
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
        weights = self._read_up_to[end] - self._read_up_to[start]
        state = (self._state_up_to[end] - self._state_up_to[start]) * workload.context
        sequences = max(workload.sampled, 1)  # a chunk of a prompt samples nothing
        state += (self._fixed_state_up_to[end] - self._fixed_state_up_to[start]) * sequences
        return Work(weights + state, weights * workload.rows / self._bytes_per_weight)

    def head_work(self, workload: Workload) -> Work:
        if not workload.sampled:
            return Work(0, 0)
        return Work(self._head_bytes, self._head_bytes * workload.sampled / self._bytes_per_weight)

    def work(self, start: int, end: int, workload: Workload) -> Work:
        """With the head, if the layers are the last."""
        layers = self.layers_work(start, end, workload)
        head = self.head_work(workload) if end == self.layer_count else Work(0, 0)
        return Work(layers.bytes_read + head.bytes_read, layers.multiply_adds + head.multiply_adds)


def sizes_of(spec: ShardSpec) -> ShardSizes:
    """Of shards like this one."""
    return _sizes_of_whole(replace(spec, start=0, end=spec.model.architecture.layer_count))


_sizes_of_whole = lru_cache(maxsize=256)(ShardSizes)
