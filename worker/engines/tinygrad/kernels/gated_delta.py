"""The gated delta rule. A prompt and a single token go through the same recurrence.

A sequence's slot holds the matrix of each value head, and then a ring of the convolution's latest inputs, in which a
token's place follows from its position.
"""

from tinygrad import Tensor, UOp, dtypes
from tinygrad.dtype import AddrSpace

from shardctl.shared.models.blocks import GatedDelta
from shardctl.shared.models.blocks.gated_delta import L2_NORM_EPS
from shardctl.worker.engines.tinygrad.batch import DeviceSpans
from shardctl.worker.engines.tinygrad.kernels.loops import Loops, SymbolicCount, as_index, launch, result_for, rows_in
from shardctl.worker.engines.tinygrad.kernels.rowwise import sum_squares

_MAX_POSITIONS = 1 << 30


class _Span:
    """What a kernel knows of one span, from its row of `DeviceSpans.spans`, and where its state is."""

    def __init__(self, spans: UOp, index: UOp, states: UOp, block: GatedDelta) -> None:
        self.first_row, self.last_row = (as_index(spans[index, field], spans.shape[0]) for field in range(2))
        self.start = as_index(spans[index, 2], _MAX_POSITIONS)  # the position of its first row
        self._slot = as_index(spans[index, 3], states.shape[0])
        self._states = states
        self._block = block

    def position(self, row: UOp) -> UOp:
        """That row may lie before the first, and then stands for an earlier token of the sequence."""
        return self.start + row - self.first_row

    def matrix(self, head: UOp, key_dim: UOp, value_dim: UOp) -> UOp:
        return self._states[self._slot, (head * self._block.key_dim + key_dim) * self._block.value_dim + value_dim]

    def history(self, row: UOp, channel: UOp) -> UOp:
        block = self._block
        place = self.position(row).maximum(0) % (block.conv_size - 1)
        matrices = block.value_heads * block.key_dim * block.value_dim
        return self._states[self._slot, matrices + place * block.channels + channel]


def convolve(x: Tensor, taps: Tensor, states: Tensor, table: DeviceSpans, block: GatedDelta) -> Tensor:
    """The causal convolution and SiLU. It brings the ring of inputs up to date too."""
    convolved = launch(_convolve, result_for(x), x, taps, states, table.rows, table.spans, block=block)
    if block.conv_size > 1:
        launch(_keep_history, states, x, table.spans, block=block, total=table.total)
    return convolved


def _convolve(loops: Loops, out: UOp, x: UOp, taps: UOp, states: UOp, rows: UOp, spans: UOp, block: GatedDelta) -> UOp:
    row, channel = loops.each(rows_in(out), block.channels)
    span = _Span(spans, as_index(rows[row], spans.shape[0]), states, block)
    own_tap = (channel + 1) * block.conv_size - 1
    total = x[row, channel] * taps[own_tap]
    for age in range(1, block.conv_size):
        earlier = row - age
        value = (earlier < span.first_row).where(span.history(earlier, channel), x[earlier.maximum(0), channel])
        total = total + (span.position(earlier) < 0).where(0.0, value) * taps[own_tap - age]
    return out[row, channel].store(total * total.sigmoid())


def _keep_history(loops: Loops, states: UOp, x: UOp, spans: UOp, block: GatedDelta, total: SymbolicCount) -> UOp:
    """A span that is shorter than the ring stores its first row several times."""
    index, channel = loops.each(total.value, block.channels)
    span = _Span(spans, index, states, block)
    ages = loops.in_turn(block.conv_size - 1)
    row = (span.last_row - ages.index).maximum(span.first_row)
    return span.history(row, channel).store(x[row, channel]).end(*ages.ranges)


def decay_factors(decay_beta: Tensor, decay_log: Tensor, decay_bias: Tensor) -> Tensor:
    """For each value head how much of its matrix a token keeps, and then for each how strongly the token writes."""
    return launch(_decay_factors, result_for(decay_beta), decay_beta, decay_log, decay_bias)


def _decay_factors(loops: Loops, out: UOp, decay_beta: UOp, decay_log: UOp, decay_bias: UOp) -> UOp:
    heads = decay_log.shape[0]
    row, column = loops.each(rows_in(out), 2 * heads)
    value = decay_beta[row, column]
    shifted = value + decay_bias[column % heads]
    softplus = shifted.maximum(0.0) + (1 + (-shifted.abs()).exp()).log()
    kept = (-decay_log[column % heads].exp() * softplus).exp()
    return out[row, column].store((column < heads).where(kept, value.sigmoid()))


def recur(x: Tensor, factors: Tensor, states: Tensor, table: DeviceSpans, block: GatedDelta) -> Tensor:
    """Each row's outputs, from its convolved queries, keys and values. It brings the matrices up to date too."""
    squares = sum_squares(x, 2 * block.key_heads, block.key_dim)
    out = result_for(x, block.value_heads * block.value_dim)
    counts = {"total": table.total, "longest": table.longest}
    return launch(_recur, out, states, x, squares, factors, table.spans, block=block, **counts)


def _recur(
    loops: Loops,
    out: UOp,
    states: UOp,
    x: UOp,
    squares: UOp,
    factors: UOp,
    spans: UOp,
    block: GatedDelta,
    total: SymbolicCount,
    longest: SymbolicCount,
) -> UOp:
    """A thread takes one column of one matrix through all the rows of its span, and needs no other thread's results.

    Every span counts as far as the longest. Past its end it repeats its last row, and leaves the column as it is.
    """
    size = block.key_dim
    index, head, dim = loops.each(total.value, block.value_heads, block.value_dim)
    span = _Span(spans, index, states, block)
    column = UOp.placeholder((size,), dtypes.float32, slot=-1, addrspace=AddrSpace.REG).after(*loops.outputs)
    at = loops.in_turn(size)
    stored = span.start.eq(0).where(0.0, span.matrix(head, at.index, dim))
    column = column.after(column[at.index].store(stored).end(*at.ranges))

    steps = loops.in_turn(longest.value)
    is_own = span.first_row + steps.index <= span.last_row
    row = (span.first_row + steps.index).minimum(span.last_row)
    query_head = head % block.key_heads if block.tiled_heads else head // block.group
    key_head = block.key_heads + query_head
    query_scale = ((squares[row, query_head] + L2_NORM_EPS) * size).rsqrt()
    key_scale = (squares[row, key_head] + L2_NORM_EPS).rsqrt()
    value = x[row, 2 * block.key_heads * size + head * block.value_dim + dim]
    kept = is_own.where(factors[row, head], 1.0)
    strength = is_own.where(factors[row, block.value_heads + head], 0.0)

    before = column.after(*steps.ranges)
    at = loops.terms(size)
    recalled = at.sum(before[at.index] * x[row, key_head * size + at.index]) * key_scale * kept
    correction = (value - recalled) * strength * key_scale
    at = loops.in_turn(size)
    updated = before[at.index] * kept + x[row, key_head * size + at.index] * correction
    after = column.after(before[at.index].store(updated).end(*at.ranges))
    at = loops.terms(size)
    output = at.sum(after[at.index] * x[row, query_head * size + at.index]) * query_scale
    final = column.after(out[row, head * block.value_dim + dim].store(output).end(*steps.ranges))

    at = loops.in_turn(size)
    return span.matrix(head, at.index, dim).store(final[at.index]).end(*at.ranges)
