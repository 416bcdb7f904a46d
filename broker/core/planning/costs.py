"""What a placement costs, in memory and in seconds."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from shardctl.broker.core.planning.plan import Machine, Placement, PlannedStage, RankGroup, Replica
from shardctl.broker.core.planning.shard_sizes import ShardSizes, Work, Workload, sizes_of
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.speeds import Speeds

# Handing a step to a stage and taking it back, beyond what a ping takes; and the same for an all-reduce.
HOP_SECONDS = 4e-4
_ALL_REDUCE_SECONDS = 3e-5
_ALL_REDUCES_IN_A_LAYER = 2
_FLOAT32_BYTES = 4

ONE_STREAM = Workload.of_streams(1)
BUSY = Workload.of_streams(8)
# Between a step of streams and a chunk of a prompt, which skips the head.
MIXED = BUSY._replace(sampled=BUSY.sampled / 2)


class GroupCosts:
    """What a stage of one model would cost on one group of machines."""

    def __init__(self, model: Model, group: RankGroup) -> None:
        self._architecture = model.architecture
        self._group = group
        self._ranks: list[tuple[Machine, ShardSizes]] = [
            (machine, sizes_of(machine.shard(model, 0, 0, rank, len(group)))) for rank, machine in enumerate(group)
        ]

    @property
    def are_layers_equal(self) -> bool:
        return all(sizes.are_layers_equal for _, sizes in self._ranks)

    def fits(self, start: int, end: int) -> bool:
        return all(sizes.memory(start, end) <= machine.memory_bytes for machine, sizes in self._ranks)

    def max_layers(self, is_first: bool = False, is_last: bool = False) -> int:
        """How many layers of the average size it has room for."""
        most = count = self._architecture.layer_count
        for machine, sizes in self._ranks:
            room = machine.memory_bytes - sizes.base_memory[is_first, is_last]
            most = min(most, room * count // sizes.memory_up_to[-1])
        return max(most, 0)

    def seconds(self, start: int, end: int, workload: Workload) -> float:
        fixed = self.fixed_seconds(start == 0, end == self._architecture.layer_count, workload)
        return fixed + self.layers_seconds(start, end, workload)

    def seconds_of_every_stage(self, workload: Workload) -> NDArray[np.float64]:
        """By start and end. Infinite where the layers do not fit, or there are none."""
        count = self._architecture.layer_count
        edges = np.arange(count + 1)
        # Near enough additive: a machine is nearly always bound by the same thing in every layer.
        up_to = np.array([self.layers_seconds(0, end, workload) for end in range(count + 1)])
        seconds = up_to - up_to[:, None]
        is_possible = edges > edges[:, None]
        for is_first, is_last in product((False, True), repeat=2):
            in_role = np.ix_((edges == 0) == is_first, (edges == count) == is_last)
            seconds[in_role] += self.fixed_seconds(is_first, is_last, workload)
            for machine, sizes in self._ranks:
                memory_up_to = np.array(sizes.memory_up_to)
                room = machine.memory_bytes - sizes.base_memory[is_first, is_last]
                is_possible[in_role] &= (memory_up_to - memory_up_to[:, None])[in_role] <= room
        return np.where(is_possible, seconds, np.inf)

    def layers_seconds(self, start: int, end: int, workload: Workload) -> float:
        """Ranks wait for the slowest."""
        slowest = max(
            _seconds(machine.speeds, sizes.layers_work(start, end, workload)) for machine, sizes in self._ranks
        )
        all_reduce = self._between_ranks(workload.rows * self._architecture.hidden * (len(self._group) - 1))
        return slowest + (end - start) * _ALL_REDUCES_IN_A_LAYER * all_reduce

    def layer_seconds(self, workload: Workload) -> float:
        """Of the average layer."""
        count = self._architecture.layer_count
        return self.layers_seconds(0, count, workload) / count

    def fixed_seconds(self, is_first: bool, is_last: bool, workload: Workload) -> float:
        """What a stage takes however few layers it has: the way there and back, and on the last stage the head."""
        speeds = self._group[0].speeds
        wire_bytes = hidden_state_bytes(self._architecture.hidden, workload.rows, is_first, is_last)
        seconds = HOP_SECONDS + speeds.round_trip_seconds + wire_bytes / speeds.link_bytes_per_second
        if is_last:
            seconds += max(_seconds(machine.speeds, sizes.head_work(workload)) for machine, sizes in self._ranks)
            others_share = 1 - 1 / len(self._group)
            seconds += self._between_ranks(workload.sampled * self._architecture.vocabulary * others_share)
        return seconds

    def _between_ranks(self, floats: float) -> float:
        """Ranks are taken to be as far from each other as from the broker."""
        if len(self._group) == 1:
            return 0.0
        latency = max(machine.speeds.round_trip_seconds for machine in self._group) / 2
        bandwidth = min(machine.speeds.link_bytes_per_second for machine in self._group)
        return _ALL_REDUCE_SECONDS + latency + _FLOAT32_BYTES * floats / bandwidth


def hidden_state_bytes(hidden: int, rows: float, is_first: bool, is_last: bool) -> float:
    """What a step sends to a stage and back. Token ids and samples are too small to count."""
    one_way = _FLOAT32_BYTES * rows * hidden
    inward = 0 if is_first else one_way
    outward = 0 if is_last else one_way
    return inward + outward


def stage_seconds(model: Model, stage: PlannedStage, workload: Workload) -> float:
    return GroupCosts(model, stage.group).seconds(stage.start, stage.end, workload)


def slowest_stage_seconds(model: Model, replica: Replica, workload: Workload) -> float:
    return max(stage_seconds(model, stage, workload) for stage in replica)


def step_seconds(model: Model, replica: Replica, workload: Workload = ONE_STREAM) -> float:
    return sum(stage_seconds(model, stage, workload) for stage in replica)


def stream_speed(model: Model, placement: Placement) -> float:
    """Tokens a second of one stream, which goes to the fastest replica."""
    return max((1 / step_seconds(model, replica) for replica in placement), default=0.0)


def total_speed(model: Model, placement: Placement) -> float:
    """Tokens a second under load. With every stage busy, each replica goes at the pace of its slowest."""
    return sum(BUSY.rows / slowest_stage_seconds(model, replica, BUSY) for replica in placement)


def waits(speeds: Speeds, work: Work) -> tuple[float, float]:
    """The seconds that a machine's memory needs, and those that its arithmetic does."""
    return work.bytes_read / speeds.memory_bytes_per_second, work.multiply_adds / speeds.multiply_adds_per_second


def _seconds(speeds: Speeds, work: Work) -> float:
    """A machine waits for whichever is slower."""
    return max(waits(speeds, work))
