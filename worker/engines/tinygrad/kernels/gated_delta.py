"""The gated delta rule. A prompt and a single token go through the same recurrence.

A sequence's slot holds the matrix of each value head, and then a ring of the convolution's latest inputs, in which a
token's place follows from its position.
"""

from typing import NamedTuple

from shardctl.shared.models.blocks import GatedDelta
from shardctl.shared.models.blocks.gated_delta import L2_NORM_EPS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.spans import DeviceSpans
from shardctl.worker.engines.tinygrad.language import Array, Value
from shardctl.worker.engines.tinygrad.memory import result_for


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
    """A thread takes one column of one matrix through all the rows of its span, and needs no other thread's results."""
    size = block.key_dim
    number, output = k.each(spans.table, out.shape[1])
    head, dim = output // block.value_dim, output % block.value_dim
    query_head = head % block.key_heads if block.tiled_heads else head // block.group
    span = spans[number]
    column = k.registers(k.FLOAT, size)
    for at in k.loop(size, unroll=size):
        column[at] = k.where(span.start.eq(0), 0.0, states[span.slot, (head * size + at) * block.value_dim + dim])

    for step in k.loop(span.rows):
        row = span.first_row + step
        heads = x.at(row).reshape(-1, size)
        query, key = heads.at(query_head), heads.at(block.key_heads + query_head)
        kept = decay.kept(row, head)
        key_scale = 1 / k.sqrt(_dot(key, key) + L2_NORM_EPS)
        recalled = _dot(column, key) * key_scale * kept
        value = x[row, 2 * block.key_heads * size + output]
        correction = (value - recalled) * decay.strength(row, head) * key_scale
        for at in k.loop(size, unroll=size):
            column[at] = column[at] * kept + key[at] * correction
        out[row, output] = _dot(column, query) / k.sqrt((_dot(query, query) + L2_NORM_EPS) * size)

    for at in k.loop(size, unroll=size):
        states[span.slot, (head * size + at) * block.value_dim + dim] = column[at]


def _dot(first: Array, second: Array) -> Value:
    total = k.Variable(0.0)
    for at in k.loop(first.size, unroll=first.size):
        total.value += first[at] * second[at]
    return total.value
