"""One step on one shard."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.codec import Frame
from shardctl.shared.protocol.messages import Step
from shardctl.shared.protocol.steps import Fork, Free, Sample, SampleRequest, Truncate
from shardctl.worker.core.shard import Shard

Sampler = Callable[[NDArray[np.float32], Sequence[SampleRequest]], list[Sample]]


def run_step(
    shard: Shard, spec: ShardSpec, sample: Sampler, step: Step, payload: Frame
) -> tuple[tuple[Sample, ...], bytes]:
    """Return the samples from the last stage, or the hidden states from any other. Only rank 0 has either."""
    for operation in step.operations:
        match operation:
            case Fork(handle, parent, length):
                shard.fork(handle, parent, length)
            case Truncate(handle, length):
                shard.truncate(handle, length)
            case Free(handle):
                shard.free(handle)
    if not step.spans:
        return (), b""
    if spec.is_first:
        inputs = np.frombuffer(payload, "<i4")
    else:
        inputs = np.frombuffer(payload, "<f4").reshape(-1, spec.model.architecture.hidden)
    output = shard.forward(step.spans, inputs, [draw.row for draw in step.draws])
    if spec.rank:
        return (), b""
    if spec.is_last:
        return tuple(sample(output, step.draws)) if step.draws else (), b""
    return (), output.tobytes()
