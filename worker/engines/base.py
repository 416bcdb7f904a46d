"""What a worker needs from an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.model import ServedDtype, ShardSpec
from shardctl.shared.progress import OnProgress
from shardctl.shared.steps import Span
from shardctl.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Device:
    """`name` is what `--device` takes."""

    engine: str
    name: str
    description: str
    is_accelerator: bool = False


class Shard(Protocol):
    """Some layers of a model, with a KV cache. One thread loads it and makes every call.

    It holds up to MAX_SEQUENCES sequences whose lengths add up to the model's `kv_tokens`, however they came about. A
    fork whose parent is freed straight afterwards needs no room beyond that.
    """

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        """Compute the spans, each of which starts where its sequence ends.

        `inputs` has a row for each token of each span: an int32 id on the first stage, a float32 hidden state on the
        others. It may be unaligned and read-only. The result is the hidden states of those rows or, on the last stage,
        the logits of `logit_rows` (ascending) alone. It is valid until the next call.
        """

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def lengths(self) -> dict[int, int]:
        """The number of tokens that each sequence holds, by handle."""

    def close(self) -> None:
        """Give back the weights and the cache."""


class Engine(Protocol):
    """Made on one thread and then used on another."""

    name: str
    device: str
    families: tuple[str, ...]
    dtypes: tuple[ServedDtype, ...]
    numerics: int
    """Goes up whenever a change to the engine alters any bit of its results."""

    @property
    def memory_bytes(self) -> int | None:
        """What its device can hold, or None if it computes in the machine's own memory. Raises if that is unknown."""

    def load(self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> Shard:
        """Return a shard that is compiled and ready. `on_progress` may raise, to abandon the load."""
