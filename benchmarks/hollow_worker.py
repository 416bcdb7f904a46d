"""A worker whose engine does no arithmetic, so that what is left to measure is the broker and the wire."""

import sys

import numpy as np

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Support
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.steps import Sample
from shardctl.worker.core.shard import StepInputs, StepOutputs
from shardctl.worker.server import WorkerServer, WorkerSettings
from shardctl.worker.weights.checkpoint import Checkpoint

_SAMPLE = Sample(token=1000, logprob=-1.0)


class HollowShard:
    """A `Shard` that answers every step at once, with zeros or with one fixed token."""

    def __init__(self, spec: ShardSpec) -> None:
        self._is_last = spec.is_last
        self._hidden = np.zeros((spec.limits.step_tokens, spec.model.architecture.hidden), np.float32)

    def step(self, inputs: StepInputs) -> StepOutputs:
        if self._is_last:
            return StepOutputs(samples=[_SAMPLE] * len(inputs.sample_tasks))
        return StepOutputs(hidden=self._hidden[: len(inputs.tokens)])

    def fork(self, handle: int, parent: int, length: int) -> None: ...

    def truncate(self, handle: int, length: int) -> None: ...

    def free(self, handle: int) -> None: ...

    def snapshot(self, handle: int, length: int) -> None: ...

    def drop_snapshot(self, handle: int, length: int) -> None: ...

    def lengths(self) -> dict[int, int]:
        return {}

    def close(self) -> None: ...


class HollowEngine:
    """An `Engine` that loads no weights."""

    name = "hollow"
    device = "none"
    support = Support(blocks=frozenset({"attention", "mlp"}), encodings=frozenset({"bf16"}))
    has_unencrypted_ranks = False
    numerics = 0
    memory_bytes: int | None = None

    def measure(self) -> Speeds:
        return Speeds()

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: object
    ) -> HollowShard:
        return HollowShard(spec)


if __name__ == "__main__":
    address, name = sys.argv[1:]
    WorkerServer(
        Address.parse(address), None, HollowEngine(), WorkerSettings(name, threads=1, memory_bytes=10**10)
    ).run()
