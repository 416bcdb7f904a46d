"""The phases of the gated delta rule."""

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import GatedDelta
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.gated_delta import DeltaJob, convolve, keep_history, recur
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace


def gated_delta(
    space: Workspace,
    block: GatedDelta,
    weights: MappedWeights,
    gain: Pointer,
    states: NDArray[np.float32],
    outputs: Rows,
) -> Phases:
    batch = space.batch
    size = block.value_heads * block.value_dim
    gates = space.floats("gates", 2 * size)
    job = DeltaJob(
        batch=batch.span_table(),
        key_heads=block.key_heads,
        value_heads=block.value_heads,
        key_dim=block.key_dim,
        value_dim=block.value_dim,
        conv_size=block.conv_size,
        key_head_of=Pointer(np.array([block.key_head_of(head) for head in range(block.value_heads)])),
        taps=Pointer(weights.vector("convolution").array.reshape(-1, block.conv_size).T.copy()),
        decay_log=weights.vector("decay_log"),
        decay_bias=weights.vector("decay_bias"),
        projected=space.floats("qkv", block.channels),
        convolved=space.floats("convolved", block.channels),
        decay_beta=space.floats("decay and beta", 2 * block.value_heads + LANES),
        states=Rows(Pointer(states), states.shape[-1]),
        target=gates.from_column(size),
    )
    yield from space.project_in(
        weights, gain, {"qkv": job.projected, "output_gate": gates, "decay_beta": job.decay_beta}
    )
    yield Phase(convolve, job, batch.rows)
    yield Phase(keep_history, job, batch.spans_times(1))
    yield Phase(recur, job, batch.spans_times(block.value_heads))
    yield space.normalise_heads(job.target, block.value_heads, block.value_dim, weights.vector("output_norm"))
    yield from space.activate("silu", gates, weights, "output")
    yield from space.project_out(weights, "output", outputs)
