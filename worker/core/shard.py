"""What a step needs from an engine."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.protocol.steps import Span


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
