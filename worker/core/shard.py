"""What a step needs from an engine."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.steps import PoolRequest, Sample, Sampling, Span, Tile, TileRows
from shardctl.worker.core.trainer import StartTrainer

MAX_ROUNDS_IN_A_ROW = 8


class SampleTask(NamedTuple):
    """All that a sampler needs to pick or score one token: a `SampleRequest`, with what is known of its sequence."""

    row: int  # of the step
    position: int  # with the seed, it keys the noise
    sampling: Sampling = Sampling()
    given: int | None = None  # the token, if it is only to be scored
    history: bytes = b""  # the tokens before `position` as int32, if a penalty needs them
    prompt_length: int = 0
    top_logprobs: int = 0
    mask: bytes = b""  # a set bit for each token that may be drawn; empty allows all


class StepInputs(NamedTuple):
    """What a shard is to compute. The arrays have a row for each token, and may be unaligned and read-only."""

    spans: Sequence[Span]  # each starts where its sequence ends
    tokens: NDArray[np.int32]  # on every stage
    hidden: NDArray[np.float32] | None = None  # from the stage before, if there is one
    sample_tasks: Sequence[SampleTask] = ()  # for the last stage, in the order of their rows
    pool_requests: Sequence[PoolRequest] = ()  # in the order of their spans
    tile_rows: Sequence[TileRows] = ()  # their `hidden` takes the place of their tokens' embeddings, unscaled
    rope_positions: NDArray[np.int32] | None = None  # three for each row, if any differs from the row's position


class StepOutputs(NamedTuple):
    """What a shard has computed. Of the ranks of a stage, only the first need return anything."""

    # For the next stage or, from the last, a vector for each pool request. It is valid until the next step.
    hidden: NDArray[np.float32] | None = None
    samples: Sequence[Sample] = ()  # from the last stage, one for each task


class TileEncoder(Protocol):
    """A loaded vision tower. The thread of its shard makes every call."""

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        """The tile's rows, as wide as the language model's hidden state."""

    def close(self) -> None: ...


class Shard(Protocol):
    """Some layers of a model, with a KV cache. One thread loads it and makes every call.

    It holds up to `limits.sequences` sequences whose lengths add up to the model's `kv_tokens`, however they came
    about. A fork whose parent is freed straight afterwards needs no room beyond that.

    If the model has a `BoundedState`, a sequence is forked or truncated only at its end, at 0, or at a snapshot.
    That state must be shared until a step writes to it. So the budget holds only at each `step`, counts a snapshot once
    however many forks have inherited it, and counts nothing for a sequence that ends at a snapshot and is not extended.
    """

    def step(self, inputs: StepInputs) -> StepOutputs: ...

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def snapshot(self, handle: int, length: int) -> None: ...

    def drop_snapshot(self, handle: int, length: int) -> None: ...

    def lengths(self) -> dict[int, int]:
        """The number of tokens that each sequence holds, by handle."""

    def close(self) -> None:
        """Give back the weights and the cache."""


@runtime_checkable
class RoundsShard(Protocol):
    """A `Shard` that can go on from its own samples, without waiting for them. Any other is stepped round by round."""

    def step_rounds(self, rounds: Iterable[StepInputs]) -> Sequence[Sample]:
        """Run up to `MAX_ROUNDS_IN_A_ROW` steps on a whole model, and return their samples, round after round.

        Each round after the first has one row and one task for each task of the round before, in the same order. Its
        `tokens` are zeros that stand for the samples of that round, and its histories end where the first round's do.
        """


class LoadedShard(NamedTuple):
    """All that a worker holds for one `ShardSpec`."""

    shard: Shard
    tower: TileEncoder | None = None
    start_trainer: StartTrainer | None = None  # if its engine can train
