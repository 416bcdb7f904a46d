"""What a placement costs, in memory and in seconds."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shardctl.shared.models.spec import BYTES_PER_WEIGHT, Model, ShardSpec
from shardctl.shared.protocol.speeds import Speeds

# Handing a step to a stage and taking it back, beyond what a ping takes; and the same for an all-reduce.
HOP_SECONDS = 4e-4
_ALL_REDUCE_SECONDS = 3e-5


@dataclass(frozen=True)
class Machine:
    """`memory_bytes` is what this model may use of it. With `is_private`, no other machine can call its address."""

    name: str
    memory_bytes: int
    speeds: Speeds = Speeds()
    engine: str = "cpu"
    can_rank: bool = True
    is_private: bool = False
    held: ShardSpec | None = None


# The machines of one stage, by rank.
RankGroup = tuple[Machine, ...]


class Workload(NamedTuple):
    """A step: its rows, how many of them pass through the head, and the cached tokens that they read in all."""

    rows: float
    sampled: float
    context: float

    @classmethod
    def of_streams(cls, streams: float) -> "Workload":
        return cls(streams, streams, 256 * streams)


ONE_STREAM = Workload.of_streams(1)
BUSY = Workload.of_streams(8)
# Between a step of streams and a chunk of a prompt, which skips the head.
MIXED = BUSY._replace(sampled=BUSY.sampled / 2)


class Sizes(NamedTuple):
    """Of one rank. Memory grows by `layer_memory` from a base, which is by role: middle, first, last, or both."""

    layer_memory: int
    base_memory: tuple[int, int, int, int]
    layer_bytes: int
    head_bytes: int
    kv_bytes: int
    bytes_per_weight: float

    def work(self, layers: int, is_last: bool, load: Workload) -> tuple[float, float]:
        """The bytes that a step reads, and its multiply-adds."""
        weights, head = layers * self.layer_bytes, self.head_bytes * (is_last and load.sampled > 0)
        products = (weights * load.rows + head * load.sampled) / self.bytes_per_weight
        return weights + head + layers * self.kv_bytes * load.context, products


class PlannedStage(NamedTuple):
    unit: RankGroup
    start: int
    end: int

    def specs(self, model: Model) -> list[ShardSpec]:
        ranks, is_mlx = len(self.unit), self.unit[0].engine == "mlx"
        return [ShardSpec(model, self.start, self.end, rank, ranks, is_mlx and ranks > 1) for rank in range(ranks)]


Replica = tuple[PlannedStage, ...]
Placement = tuple[Replica, ...]


@lru_cache(maxsize=256)
def sizes_of(model: Model, rank: int, ranks: int, whole_tables: bool) -> Sizes:
    layers = model.architecture.layer_count
    first, last, whole = (
        ShardSpec(model, *ends, rank, ranks, whole_tables) for ends in ((0, 1), (layers - 1, layers), (0, layers))
    )
    layer = first.footprint.layer + first.kv_bytes
    bases = (
        first.scratch_bytes,
        first.memory_bytes - layer,
        last.memory_bytes - layer,
        whole.memory_bytes - layers * layer,
    )
    size = BYTES_PER_WEIGHT[model.dtype]
    return Sizes(layer, bases, first.layer_bytes, first.footprint.head, first.kv_bytes_per_token, size)


def _ranks(model: Model, unit: RankGroup) -> list[tuple[Machine, Sizes]]:
    whole_tables = len(unit) > 1 and unit[0].engine == "mlx"
    return [(machine, sizes_of(model, rank, len(unit), whole_tables)) for rank, machine in enumerate(unit)]


def most_layers(model: Model, unit: RankGroup, is_first: bool, is_last: bool) -> int:
    role = is_first + 2 * is_last
    room = min((m.memory_bytes - sizes.base_memory[role]) // sizes.layer_memory for m, sizes in _ranks(model, unit))
    return max(min(room, model.architecture.layer_count), 0)


def layer_seconds(model: Model, unit: RankGroup, load: Workload) -> float:
    """A machine waits for its memory or its arithmetic, whichever is slower, and ranks wait for the slowest."""
    seconds = max(_seconds(machine.speeds, *sizes.work(1, False, load)) for machine, sizes in _ranks(model, unit))
    return seconds + 2 * _between_ranks(unit, load.rows * model.architecture.hidden * (len(unit) - 1))


def fixed_seconds(model: Model, unit: RankGroup, is_first: bool, is_last: bool, load: Workload) -> float:
    """What a stage takes however few layers it has: the way there and back, and on the last stage the head."""
    a, speeds = model.architecture, unit[0].speeds
    wire = 4 * load.rows * a.hidden * (2 - is_first - is_last) / speeds.link_bytes_per_second
    seconds = HOP_SECONDS + speeds.round_trip_seconds + wire
    if is_last:
        seconds += max(_seconds(machine.speeds, *sizes.work(0, True, load)) for machine, sizes in _ranks(model, unit))
        seconds += _between_ranks(unit, load.sampled * a.vocabulary * (1 - 1 / len(unit)))
    return seconds


def stage_seconds(model: Model, stage: PlannedStage, load: Workload) -> float:
    fixed = fixed_seconds(model, stage.unit, stage.start == 0, stage.end == model.architecture.layer_count, load)
    return fixed + (stage.end - stage.start) * layer_seconds(model, stage.unit, load)


def step_seconds(model: Model, replica: Replica, load: Workload = ONE_STREAM) -> float:
    return sum(stage_seconds(model, stage, load) for stage in replica)


def stream_speed(model: Model, placement: Placement) -> float:
    """Tokens a second of one stream, which goes to the fastest replica."""
    return max((1 / step_seconds(model, replica) for replica in placement), default=0.0)


def total_speed(model: Model, placement: Placement) -> float:
    """With every stage busy, each replica goes at the pace of its slowest."""
    return sum(BUSY.rows / max(stage_seconds(model, stage, BUSY) for stage in replica) for replica in placement)


def _seconds(speeds: Speeds, read: float, multiply_adds: float) -> float:
    return max(read / speeds.memory_bytes_per_second, multiply_adds / speeds.multiply_adds_per_second)


def _between_ranks(unit: RankGroup, floats: float) -> float:
    """Ranks are taken to be as far from each other as from the broker."""
    if len(unit) == 1:
        return 0.0
    latency = max(machine.speeds.round_trip_seconds for machine in unit) / 2
    return _ALL_REDUCE_SECONDS + latency + 4 * floats / min(machine.speeds.link_bytes_per_second for machine in unit)
