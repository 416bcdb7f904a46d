"""What every block says of itself."""

from typing import ClassVar, Self

from msgspec import Struct

from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import WeightSpec


class Block(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    """A part of a layer, as data: its settings, its tensors and what it keeps between steps.

    Loading, memory and planning follow from these answers. The arithmetic is in each engine's `model.py`.
    """

    # Why `max_ranks` is no higher, for a refusal.
    rank_rule: ClassVar[str] = "it cannot be divided"

    @property
    def kind(self) -> str:
        """Its tag, which is the name under which engines declare it."""
        return str(self.__struct_config__.tag)

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """What `rank` holds of it, by the names that engines use. The order is part of the converted weights."""
        raise NotImplementedError

    def scratch_floats(self, hidden: int) -> int:
        """How many intermediate values it computes for one token."""
        raise NotImplementedError

    @property
    def state_bytes_per_token(self) -> int:
        """What it keeps for each token of a sequence, as a KV cache does."""
        return 0

    @property
    def state_bytes_per_sequence(self) -> int:
        """What it keeps for a sequence of any length, as a recurrent block does."""
        return 0

    def held_window(self, context: int) -> int | None:
        """For how many of its latest tokens a sequence keeps `state_bytes_per_token`. None stands for all."""
        return None

    @property
    def max_ranks(self) -> int:
        """Among how many tensor-parallel ranks it can be divided."""
        return 1

    def sliced(self, rank: Rank) -> Self:
        """The narrower block that `rank` computes."""
        return self


def check_positive(block: Struct, *sizes: str) -> None:
    for size in sizes:
        value = getattr(block, size)
        if value is not None and value < 1:
            raise ValueError(f"its size `{size}` is {value}")
