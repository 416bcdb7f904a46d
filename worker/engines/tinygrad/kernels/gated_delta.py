"""The gated delta rule. A prompt and a single token go through the same recurrence.

A sequence's slot holds the matrix of each value head, and then a ring of the convolution's latest inputs, in which a
token's place follows from its position.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardctl.shared.models.blocks import GatedDelta
from shardctl.shared.models.blocks.gated_delta import L2_NORM_EPS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.spans import DeviceSpans
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for

_THREADS = 128
_LANES_FOR_A_COLUMN = 8


class Decay(NamedTuple):
    """What decides how much of a head's matrix a token keeps, and how strongly it writes."""

    inputs: Array  # for each row, the decays of all heads and then their betas
    log: Array
    bias: Array

    def kept(self, row: Value, head: Value) -> Value:
        shifted = self.inputs[row, head] + self.bias[head]
        softplus = k.maximum(shifted, 0.0) + k.log(1 + k.exp(-abs(shifted)))
        return k.exp(-k.exp(self.log[head]) * softplus)

    def strength(self, row: Value, head: Value) -> Value:
        return k.sigmoid(self.inputs[row, self.log.size + head])


def convolve(x: Array, taps: Array, states: Array, spans: DeviceSpans, block: GatedDelta) -> Array:
    """The causal convolution and SiLU. It brings the ring of inputs up to date too."""
    out = result_for(x)
    _convolve(out, x, taps.reshape(block.channels, block.conv_size), states, spans, block)
    return out


@k.kernel
def _convolve(out: Array, x: Array, taps: Array, states: Array, spans: DeviceSpans, block: GatedDelta) -> None:
    """A thread takes one channel through all the rows of its span."""
    number, channel = k.each(spans.table, block.channels)
    span = spans[number]
    remembered = block.conv_size - 1

    def in_ring(position: Value) -> tuple[Value, Value]:
        matrices = block.value_heads * block.key_dim * block.value_dim
        return span.slot, matrices + (position + remembered) % remembered * block.channels + channel

    earlier = [span.start - age for age in range(remembered, 0, -1)]
    window = [k.Variable(k.where(position < 0, 0.0, states[in_ring(position)])) for position in earlier]
    weights = [taps[channel, tap] for tap in range(block.conv_size)]
    for step in k.loop(span.rows):
        inputs = [*(each.value for each in window), x[span.first_row + step, channel]]
        total = k.total_of(value * weight for value, weight in zip(inputs, weights, strict=True))
        out[span.first_row + step, channel] = total * k.sigmoid(total)
        for each, value in zip(window, inputs[1:], strict=True):
            each.value = value
    for each, position in zip(window, earlier, strict=True):
        states[in_ring(position + span.rows)] = each.value


def recur(x: Array, decay: Decay, states: Array, spans: DeviceSpans, block: GatedDelta) -> Array:
    """Each row's outputs, from its convolved queries, keys and values. It brings the matrices up to date too."""
    out = result_for(x, block.value_heads * block.value_dim)
    _recur(out, x, decay, states, spans, block)
    return out


@k.kernel
def _recur(out: Array, x: Array, decay: Decay, states: Array, spans: DeviceSpans, block: GatedDelta) -> None:
    """A few lanes keep one column of one matrix in their registers, through all the rows of its span."""
    size = block.key_dim
    sharing = math.gcd(size, _LANES_FOR_A_COLUMN) if k.features().has_intrinsics else 1  # shuffles are dear elsewhere
    columns = math.gcd(out.shape[1], _THREADS // sharing) if k.features().has_threads else 1
    if columns * sharing % 32:  # a shuffle takes a whole warp
        sharing = 1
    number, stretch = k.grid_of_rows(spans.table, out.shape[1] // columns, threads=columns * sharing)
    output, part = stretch * columns + k.thread() // sharing, k.thread() % sharing
    head, dim = output // block.value_dim, output % block.value_dim
    query_head = head % block.key_heads if block.tiled_heads else head // block.group
    span = spans[number]
    matrix = states.at(span.slot).reshape(block.value_heads, size // sharing, sharing, block.value_dim).at(head)
    column, query, key = (k.registers(k.FLOAT, size // sharing) for _ in range(3))
    for at in _places(column):
        column[at] = k.where(span.start.eq(0), 0.0, matrix[at, part, dim])

    def dot(first: Array, second: Array) -> Value:
        total = k.Variable(0.0)
        for at in _places(column):
            total.value += first[at] * second[at]
        return k.warp_sum(total.value, sharing)

    for step in k.loop(span.rows):
        row = span.first_row + step
        heads = x.at(row).reshape(2, block.key_heads, size // sharing, sharing)
        for at in _places(column):
            query[at], key[at] = heads[0, query_head, at, part], heads[1, query_head, at, part]
        kept = decay.kept(row, head)
        key_scale = 1 / k.sqrt(dot(key, key) + L2_NORM_EPS)
        recalled = dot(column, key) * key_scale * kept
        correction = (x[row, heads.size + output] - recalled) * decay.strength(row, head) * key_scale
        for at in _places(column):
            column[at] = column[at] * kept + key[at] * correction
        out[row, output] = dot(column, query) / k.sqrt((dot(query, query) + L2_NORM_EPS) * size)

    for at in _places(column):
        matrix[at, part, dim] = column[at]


def _places(registers: Array) -> Iterator[Value]:
    return k.loop(registers.size, unroll=registers.size)
