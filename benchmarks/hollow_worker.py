"""A worker whose engine does no arithmetic, so that what is left to measure is the broker and the wire."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import MAX_STEP_TOKENS, ServedDtype, ShardSpec
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.steps import Sample, SampleRequest, Span
from shardctl.worker.sampling import host_sampler
from shardctl.worker.server import Offer, WorkerServer
from shardctl.worker.weights.checkpoint import Checkpoint

_SAMPLE = Sample(token=1000, logprob=-1.0)


class HollowShard:
    def __init__(self, spec: ShardSpec) -> None:
        self._hidden = np.zeros((MAX_STEP_TOKENS, spec.model.architecture.hidden), np.float32)

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        return self._hidden[: len(inputs)]

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def lengths(self) -> dict[int, int]:
        return {}

    def close(self) -> None: ...


class HollowEngine:
    name = "hollow"
    device = "none"
    families: tuple[str, ...] = ("llama",)
    dtypes: tuple[ServedDtype, ...] = ("bf16",)
    rank_links = None
    numerics = 0
    memory_bytes: int | None = None

    def measure(self) -> Speeds:
        return Speeds()

    def load(self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: object) -> HollowShard:
        return HollowShard(spec)


def _sample(logits: NDArray[np.float32], draws: Sequence[SampleRequest]) -> list[Sample]:
    return [_SAMPLE] * len(draws)


if __name__ == "__main__":
    address, name = sys.argv[1:]
    host_sampler.sample = _sample
    WorkerServer(Address.parse(address), None, HollowEngine(), Offer(name, 1, 10**10)).run()
