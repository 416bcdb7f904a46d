"""What the planner is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardctl.shared.models.footprint import FLOAT32_BYTES
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.models.support import EncodingSizes, Limits, Slicing
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES
from shardctl.shared.protocol.speeds import Speeds


@dataclass(frozen=True)
class Machine:
    """A worker, as far as the planner needs to know it."""

    name: str
    memory_bytes: int  # what this model may use
    speeds: Speeds = Speeds()
    engine: str = ""  # only compared: the ranks of a stage have the same
    limits: Limits = Limits()
    slicing: Slicing | None = None  # None if it cannot be a rank
    is_private: bool = False  # no other machine can call its address
    held: ShardSpec | None = None  # its shard of this model, if it has one loaded, with whichever context
    encoding_sizes: EncodingSizes = ()
    is_overflow: bool = False  # a processor beside a GPU, for the layers that find no room on that

    def shard(self, model: Model, start: int, end: int, rank: int = 0, ranks: int = 1) -> ShardSpec:
        whole_tables = ranks > 1 and self.slicing is not None and self.slicing.whole_tables
        encoding_sizes = tuple((name, size) for name, size in self.encoding_sizes if name in model.kept_encodings)
        rows_in_a_frame = MAX_FRAME_BYTES // (FLOAT32_BYTES * model.architecture.hidden)
        limits = self.limits.with_at_most(rows_in_a_frame).with_room_for(model.whole_rows)
        return ShardSpec(model, start, end, rank, ranks, whole_tables, limits, encoding_sizes)


# The machines that compute one stage together, by rank. Without tensor parallelism that is one.
RankGroup = tuple[Machine, ...]


class PlannedStage(NamedTuple):
    """Some consecutive layers, and the machines that are to hold them."""

    group: RankGroup
    start: int
    end: int

    def specs(self, model: Model) -> list[ShardSpec]:
        """One for each rank."""
        ranks = len(self.group)
        return [machine.shard(model, self.start, self.end, rank, ranks) for rank, machine in enumerate(self.group)]


# The stages of one pipeline, first to last.
Replica = tuple[PlannedStage, ...]
# All the pipelines of one model.
Placement = tuple[Replica, ...]


def is_all_overflow(replica: Replica) -> bool:
    return all(machine.is_overflow for stage in replica for machine in stage.group)


def unused(groups: Sequence[RankGroup], placement: Placement) -> list[RankGroup]:
    used = {machine.name for replica in placement for stage in replica for machine in stage.group}
    return [group for group in groups if not any(machine.name in used for machine in group)]
