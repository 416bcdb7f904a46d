"""The part of a shard that is the same on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.pooling import Pooling
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.shard import StepInputs, StepOutputs
from shardctl.worker.engines.common.checks import check_pictures, check_step, checked_last_rows, checked_tokens
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs

Tokens = NDArray[np.int32]

_LEAST_NORM = 1e-12  # as in torch, so that a vector of zeros stays one


def output_width(spec: ShardSpec) -> int:
    """Of the rows that a shard's `forward` returns."""
    architecture = spec.model.architecture
    return architecture.vocabulary if spec.has_head else architecture.hidden


class SequenceCache(Protocol):
    """The bookkeeping of a KV cache. Each method raises ValueError, and changes nothing, if it cannot be done."""

    lengths: dict[int, int]  # of each sequence, by handle

    def extend(self, spans: Sequence[Span]) -> None: ...

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def snapshot(self, handle: int, length: int) -> None: ...

    def drop_snapshot(self, handle: int, length: int) -> None: ...


class ShardMemory(Protocol):
    """All that a shard holds in memory."""

    @property
    def cache(self) -> SequenceCache: ...


_Loaded = TypeVar("_Loaded", bound=ShardMemory)


class HostSampledShard(ABC):
    """A `Shard` that computes logits, and leaves the sampling to the host."""

    samples_on_host = True  # a subclass that overrides `step` may spare its worker the loading of the host's sampler

    def __init__(self, spec: ShardSpec) -> None:
        self.spec = spec

    def step(self, inputs: StepInputs) -> StepOutputs:
        if pooling := self.spec.model.architecture.pooling:
            return self._pool_step(inputs, pooling)
        if inputs.pool_requests:
            raise ValueError("The step asks for vectors, but the model gives only tokens.")
        output = self._forward_step(inputs, [task.row for task in inputs.sample_tasks])
        if not self.spec.is_last:
            return StepOutputs(hidden=output)
        if self.spec.rank > 0 or not inputs.sample_tasks:
            return StepOutputs()
        # Late, so that a process that never samples does not load Numba.
        from shardctl.worker.sampling.host_sampler import sample

        return StepOutputs(samples=sample(output, inputs.sample_tasks))

    def _pool_step(self, inputs: StepInputs, pooling: Pooling) -> StepOutputs:
        if inputs.sample_tasks:
            raise ValueError("The step asks for tokens, but the model gives only vectors.")
        output = self._forward_step(inputs, checked_last_rows(inputs.spans, inputs.pool_requests))
        if self.spec.is_last and pooling.normalise:
            output = output / np.maximum(np.linalg.norm(output, axis=1, keepdims=True), _LEAST_NORM)
        return StepOutputs(hidden=output)

    def _forward_step(self, inputs: StepInputs, logit_rows: Sequence[int]) -> NDArray[np.float32]:
        rows = inputs.tokens if inputs.hidden is None else inputs.hidden
        pictures = PictureInputs(inputs.tile_rows, inputs.rope_positions)
        if pictures.is_empty:
            return self.forward(inputs.spans, rows, logit_rows, inputs.tokens)
        return self.forward(inputs.spans, rows, logit_rows, inputs.tokens, pictures)

    @abstractmethod
    def forward(
        self,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None = None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        """Compute the spans, from token ids on the first stage and from hidden states on the others.

        A later stage needs `tokens` as well if the model has per-layer embeddings. `pictures` is passed only if the
        step has any, so an engine that does not declare `picture_rows` can leave it out.

        The result is the hidden states of all rows or, on the last stage, the logits of `logit_rows` (ascending). A
        model that pools has no head, and gives those rows after the final norm. It is valid until the next call.
        """


class BaseShard(HostSampledShard, Generic[_Loaded]):
    """A `Shard` that checks every call and keeps the cache's books, which leaves an engine only `_compute`."""

    def __init__(self, spec: ShardSpec, loaded: _Loaded) -> None:
        super().__init__(spec)
        self._loaded: _Loaded | None = loaded

    def forward(
        self,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None = None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        loaded = self._open()
        logit_rows = logit_rows if self.spec.is_last else ()
        tokens = self._admit(spans, inputs, logit_rows, tokens, pictures)
        if pictures.is_empty:
            return self._compute(loaded, spans, inputs, logit_rows, tokens)
        return self._compute(loaded, spans, inputs, logit_rows, tokens, pictures)

    def _admit(
        self,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs,
    ) -> Tokens | None:
        """Check a step and make room for it in the cache. Return the ids to look up, if the shard embeds."""
        tokens = inputs if self.spec.is_first else tokens
        check_step(self.spec, spans, inputs, logit_rows)
        check_pictures(self.spec, spans, pictures)
        tokens = checked_tokens(self.spec, tokens, len(inputs), pictures) if self.spec.embeds else None
        self._open().cache.extend(spans)
        return tokens

    @abstractmethod
    def _compute(
        self,
        loaded: _Loaded,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None,
        pictures: PictureInputs = NO_PICTURES,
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
