"""The part of a shard that is the same on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.shard import StepInputs, StepOutputs
from shardctl.worker.engines.common.checks import check_step, check_tokens

Tokens = NDArray[np.int32]


class SequenceCache(Protocol):
    """The bookkeeping of a KV cache. Each method raises ValueError, and changes nothing, if it cannot be done."""

    lengths: dict[int, int]  # of each sequence, by handle

    def extend(self, spans: Sequence[Span]) -> None: ...

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def snapshot(self, handle: int, length: int) -> None: ...

    def drop_snapshot(self, handle: int, length: int) -> None: ...


class LoadedModel(Protocol):
    """All that a shard holds in memory."""

    @property
    def cache(self) -> SequenceCache: ...


_Loaded = TypeVar("_Loaded", bound=LoadedModel)


class HostSampledShard(ABC):
    """A `Shard` that computes logits, and leaves the sampling to the host. To sample on a device, override `step`."""

    def __init__(self, spec: ShardSpec) -> None:
        self.spec = spec

    def step(self, inputs: StepInputs) -> StepOutputs:
        rows = inputs.tokens if inputs.hidden is None else inputs.hidden
        output = self.forward(inputs.spans, rows, [task.row for task in inputs.sample_tasks], inputs.tokens)
        if not self.spec.is_last:
            return StepOutputs(hidden=output)
        if self.spec.rank > 0 or not inputs.sample_tasks:
            return StepOutputs()
        # Late, so that a process that never samples does not load Numba.
        from shardctl.worker.sampling.host_sampler import sample

        return StepOutputs(samples=sample(output, inputs.sample_tasks))

    @abstractmethod
    def forward(
        self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int], tokens: Tokens | None = None
    ) -> NDArray[np.float32]:
        """Compute the spans, from token ids on the first stage and from hidden states on the others.

        A later stage needs `tokens` as well if the model has per-layer embeddings.

        The result is the hidden states of all rows or, on the last stage, the logits of `logit_rows` (ascending). It
        is valid until the next call.
        """


class BaseShard(HostSampledShard, Generic[_Loaded]):
    """A `Shard` that checks every call and keeps the cache's books, which leaves an engine only `_compute`."""

    def __init__(self, spec: ShardSpec, loaded: _Loaded) -> None:
        super().__init__(spec)
        self._loaded: _Loaded | None = loaded

    def forward(
        self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int], tokens: Tokens | None = None
    ) -> NDArray[np.float32]:
        loaded = self._open()
        logit_rows = logit_rows if self.spec.is_last else ()
        tokens = inputs if self.spec.is_first else tokens
        check_step(self.spec, spans, inputs, logit_rows)
        if self.spec.embeds:
            check_tokens(self.spec, tokens, len(inputs))
        loaded.cache.extend(spans)
        return self._compute(loaded, spans, inputs, logit_rows, tokens if self.spec.embeds else None)

    @abstractmethod
    def _compute(
        self,
        loaded: _Loaded,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
    ) -> NDArray[np.float32]:
        """`forward`, once its arguments are checked and the cache has room. There are `tokens` if the shard embeds."""

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._open().cache.fork(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._open().cache.truncate(handle, length)

    def free(self, handle: int) -> None:
        self._open().cache.free(handle)

    def snapshot(self, handle: int, length: int) -> None:
        self._open().cache.snapshot(handle, length)

    def drop_snapshot(self, handle: int, length: int) -> None:
        self._open().cache.drop_snapshot(handle, length)

    def lengths(self) -> dict[int, int]:
        return dict(self._open().cache.lengths)

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded = None
            self._release()

    @abstractmethod
    def _release(self) -> None:
        """Give back what dropping the loaded model does not."""

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded
