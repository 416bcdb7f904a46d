"""What the last stage knows of each sequence, so that no step has to repeat it."""

from array import array
from collections.abc import Iterable, Sequence

from shardctl.shared.protocol.steps import CacheOperation, Fork, Free, SampleRequest, SamplingSetup, Span, Truncate
from shardctl.worker.core.shard import SampleTask


class SequenceLog:
    """The tokens and the sampling settings of the sequences in one KV cache. It follows the same operations."""

    def __init__(self) -> None:
        self._tokens: dict[int, array[int]] = {}
        self._setups: dict[int, SamplingSetup] = {}

    def apply(self, operation: CacheOperation) -> None:
        match operation:
            case Fork(handle, parent, length):
                self._tokens[handle] = self._tokens[parent][:length]
            case Truncate(handle, length):
                del self._tokens[handle][length:]
            case Free(handle):
                del self._tokens[handle]
                self._setups.pop(handle, None)

    def extend(self, spans: Sequence[Span], token_bytes: bytes) -> None:
        tokens = array("i", token_bytes)
        row = 0
        for span in spans:
            self._tokens.setdefault(span.handle, array("i")).extend(tokens[row : row + span.count])
            row += span.count

    def set_up(self, setups: Iterable[SamplingSetup]) -> None:
        for setup in setups:
            self._setups[setup.handle] = setup

    def task_for(self, request: SampleRequest) -> SampleTask:
        setup = self._setups[request.handle]
        is_penalised = setup.sampling.needs_history and request.given is None
        return SampleTask(
            row=request.row,
            position=request.position,
            sampling=setup.sampling,
            given=request.given,
            history=self._tokens[request.handle][: request.position].tobytes() if is_penalised else b"",
            prompt_length=setup.prompt_length,
            top_logprobs=setup.top_logprobs,
            mask=request.mask,
        )
