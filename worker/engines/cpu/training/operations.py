"""The operations between matrix products. Each gives its result with the function that takes a gradient back."""

from collections.abc import Callable

import numpy as np

from shardctl.shared.models.blocks import Activation, Attention
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import ACTIVATION_COEFFICIENTS, ActivationJob, activate
from shardctl.worker.engines.cpu.kernels.norms import HeadNormJob, normalise_heads
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, tabulate
from shardctl.worker.engines.cpu.training.kernels.attention import (
    AttentionBackJob,
    AttentionForwardJob,
    attend,
    attend_back,
)
from shardctl.worker.engines.cpu.training.kernels.rowwise import (
    NormBackJob,
    RotationJob,
    activate_back,
    normalise_back,
    rotate_heads,
)
from shardctl.worker.engines.cpu.training.workspace import Backward, TrainingWorkspace, rows_of
from shardctl.worker.training.backprop import Floats, PackedExamples


def look_up(space: TrainingWorkspace, table: PanelMatrix, examples: PackedExamples, scale: float) -> Floats:
    """The tokens' rows of a table, which is not trained."""
    rows = space.floats(len(examples.tokens), table.columns)
    job = EmbedJob(table, Pointer(examples.tokens.copy()), rows_of(rows), float(scale))
    space.run(embed, job, len(rows), table.data.element)
    return rows


def rms_norm(space: TrainingWorkspace, inputs: Floats, gain: Floats, epsilon: float) -> tuple[Floats, Backward]:
    """Of each part of a row that is as long as the gain. The way back works in place."""
    outputs = space.copy(inputs)
    job = HeadNormJob(rows_of(inputs), inputs.shape[1] // len(gain), len(gain), Pointer(gain, "float32"), epsilon)
    space.run(normalise_heads, job._replace(rows=rows_of(outputs)), len(inputs))

    def backward(gradient: Floats) -> Floats:
        space.run(normalise_back, NormBackJob(job, rows_of(gradient)), len(gradient))
        return gradient

    return outputs, backward


def gated(space: TrainingWorkspace, gates: Floats, activation: Activation) -> tuple[Floats, Backward]:
    """`gates` holds whole groups of gates, and then the values that they scale. The way back overwrites it."""
    rows, width = len(gates), gates.shape[1] // 2
    linear, cubic = ACTIVATION_COEFFICIENTS[activation]

    def job(target: Floats) -> ActivationJob:
        return ActivationJob(rows_of(gates), rows_of(target), width, space.every_row, linear, cubic)

    def backward(gradient: Floats) -> Floats:
        space.run(activate_back, job(gradient), rows)
        return gates

    outputs = space.floats(rows, width)
    space.run(activate, job(outputs), rows)
    return outputs, backward


class TrainedRope:
    """A rotary embedding, at the positions of one micro-batch."""

    def __init__(self, space: TrainingWorkspace, block: Attention, context: int, examples: PackedExamples) -> None:
        self._space = space
        self._head_dim = block.head_dim
        radians = frequencies(block.rope, block.head_dim, context)
        pairs = len(radians)
        positions = np.concatenate([np.arange(length) for length in examples.lengths])
        table = space.floats(len(positions), 2 * pairs)
        self._forward = RopeTable(
            positions=Rows(Pointer(positions), 1),
            axes=Pointer(np.zeros(pairs, np.int64)),
            frequencies=Pointer(radians),
            pairs=pairs,
            magnitude=float(block.rope.magnitude),
            interleaved=block.rope.interleaved,
            table=rows_of(table),
        )
        space.run(tabulate, self._forward, len(positions))
        opposite = space.copy(table)
        opposite[:, pairs:] *= -1
        self._backward = self._forward._replace(table=rows_of(opposite))

    def forward(self, heads: Floats) -> None:
        self._rotate(heads, self._forward)

    def backward(self, gradient: Floats) -> None:
        self._rotate(gradient, self._backward)

    def _rotate(self, heads: Floats, table: RopeTable) -> None:
        job = RotationJob(rows_of(heads), heads.shape[1] // self._head_dim, self._head_dim, table)
        self._space.run(rotate_heads, job, len(heads))


def causal_attention(
    space: TrainingWorkspace, block: Attention, examples: PackedExamples, queries: Floats, keys: Floats, values: Floats
) -> tuple[Floats, Callable[[Floats, Floats, Floats, Floats], None]]:
    """From the outputs' gradient, the way back stores the queries', and adds to the keys' and the values'."""
    rows, width = queries.shape
    chunks = block.heads * len(examples.lengths)

    def job(outputs: Floats) -> AttentionForwardJob:
        return AttentionForwardJob(
            examples=len(examples.lengths),
            edges=Pointer(np.cumsum([0, *examples.lengths])),
            group=block.group,
            head_dim=block.head_dim,
            window=min(block.window or rows, rows),
            scale=float(block.scale),
            queries=rows_of(queries),
            keys=rows_of(keys),
            values=rows_of(values),
            outputs=rows_of(outputs),
            scratch=space.attention_scratch,
        )

    def backward(gradient: Floats, of_queries: Floats, of_keys: Floats, of_values: Floats) -> None:
        key_terms = space.floats(rows, width)
        value_terms = space.floats(rows, width)
        gradients = AttentionBackJob(job(gradient), rows_of(of_queries), rows_of(key_terms), rows_of(value_terms))
        space.run(attend_back, gradients, chunks)
        for total, terms in ((of_keys, key_terms), (of_values, value_terms)):
            by_head = total.reshape(rows, block.kv_heads, block.head_dim)
            for member in range(block.group):
                by_head += terms.reshape(rows, block.kv_heads, block.group, block.head_dim)[:, :, member]

    outputs = space.floats(rows, width)
    space.run(attend, job(outputs), chunks)
    return outputs, backward
