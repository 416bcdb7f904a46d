"""Causal attention within each example, and its gradient. A chunk is one query head of one example.

It takes a line of 32 queries at a time, one to a lane, so no whole attention matrix is ever held. The pass back
computes a line's probabilities again.
"""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.elementary import exp2
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, store, store_tile
from shardctl.worker.engines.cpu.simd.vectors import fma, lane_numbers, maximum, select, splat
from shardctl.worker.engines.cpu.training.kernels.products import Strided, product
from shardctl.worker.engines.cpu.training.kernels.widening import transposed

LINE = 2 * LANES
_LOG2_E = math.log2(math.e)


class AttentionForwardJob(NamedTuple):
    """The arguments of `attend`. Each buffer has a row for each token, with its heads side by side."""

    examples: int
    edges: Pointer  # the first row of each example, and then the number of rows
    group: int  # the query heads for each key-value head
    head_dim: int
    window: int
    scale: float
    queries: Rows  # a line may read past the last row
    keys: Rows
    values: Rows
    outputs: Rows  # in the pass back, their gradient
    scratch: Rows  # a row of `scratch_floats` for each thread


class AttentionBackJob(NamedTuple):
    """The arguments of `attend_back`, with the gradients that it writes."""

    forward: AttentionForwardJob
    queries: Rows
    keys: Rows  # a term for each query head, which those of a group add up to
    values: Rows  # likewise


class _Line(NamedTuple):
    """Consecutive queries of one head, and the keys that any of them sees."""

    head: int
    first_query: int
    queries: int
    first_key: int
    keys: int


def scratch_floats(tokens: int, head_dim: int) -> int:
    """A transposed line, its probabilities and their gradient."""
    return LINE * (head_dim + 2 * tokens)


@inline
def _line_at(job: AttentionForwardJob, head: int, example: int, query: int) -> _Line:
    end = min(query + LINE, job.edges[example + 1])
    first_key = max(job.edges[example], query + 1 - job.window)
    return _Line(head, query, end - query, first_key, end - first_key)


@inline
def _part(job: AttentionForwardJob, rows: Rows, first_row: int, head: int) -> Rows:
    return Rows(rows.data + (first_row * rows.stride + head * job.head_dim), rows.stride)


@inline
def _dot_products(
    job: AttentionForwardJob, line: _Line, by_key: Rows, by_query: Rows, scratch: Pointer, dots: Pointer
) -> None:
    """For each key, its row of `by_key` times the line's rows of `by_query`."""
    queries = _part(job, by_query, line.first_query, line.head)
    keys = _part(job, by_key, line.first_key, line.head // job.group)
    for side in range(0, LINE, LANES):
        for at in range(0, job.head_dim, LANES):
            square = load_tile(queries.data + (side * queries.stride + at), queries.stride, LANES)
            store_tile(scratch + (at * LINE + side), LINE, transposed(square))
    product(
        Strided(keys.data, keys.stride, 1), Rows(scratch, LINE), Rows(dots, LINE), line.keys, LINE, job.head_dim, False
    )


@inline
def _mix_keys(job: AttentionForwardJob, line: _Line, weights: Pointer, by_key: Rows, by_query: Rows) -> None:
    """Give each query the weighted sum of the keys' rows."""
    source = _part(job, by_key, line.first_key, line.head // job.group)
    target = _part(job, by_query, line.first_query, line.head)
    product(Strided(weights, 1, LINE), source, target, line.queries, job.head_dim, line.keys, False)


@inline
def _mix_queries(job: AttentionForwardJob, line: _Line, weights: Pointer, by_query: Rows, by_key: Rows) -> None:
    """Add to each key the weighted sum of the queries' rows."""
    source = _part(job, by_query, line.first_query, line.head)
    target = _part(job, by_key, line.first_key, line.head)
    product(Strided(weights, LINE, 1), source, target, line.keys, job.head_dim, line.queries, True)


@inline
def _probabilities(job: AttentionForwardJob, line: _Line, scratch: Pointer) -> Pointer:
    """A line of them for each key."""
    scores = scratch + LINE * job.head_dim
    _dot_products(job, line, job.keys, job.queries, scratch, scores)
    for side in range(0, LINE, LANES):
        own_keys = lane_numbers() + (line.first_query + side - line.first_key)
        peak = splat(-math.inf)
        for key in range(line.keys):
            is_seen = (own_keys >= key) & (own_keys < key + job.window)
            score = select(is_seen, load(scores, key * LINE + side) * (job.scale * _LOG2_E), -math.inf)
            store(scores, key * LINE + side, score)
            peak = maximum(score, peak)
        total = splat(0.0)
        for at in range(side, line.keys * LINE, LINE):
            weight = select(load(scores, at) == -math.inf, 0.0, exp2(load(scores, at) - peak))
            store(scores, at, weight)
            total += weight
        inverse = 1.0 / total
        for at in range(side, line.keys * LINE, LINE):
            store(scores, at, load(scores, at) * inverse)
    return scores


@inline
def _softmax_back(job: AttentionForwardJob, line: _Line, probabilities: Pointer, gradient: Pointer) -> None:
    """Turn the gradient of the probabilities into that of the dot products."""
    for side in range(0, LINE, LANES):
        mean = splat(0.0)
        for at in range(side, line.keys * LINE, LINE):
            mean = fma(load(probabilities, at), load(gradient, at), mean)
        for at in range(side, line.keys * LINE, LINE):
            store(gradient, at, load(probabilities, at) * (load(gradient, at) - mean) * job.scale)


def attend(job: AttentionForwardJob, chunk: int, thread: int) -> None:
    head, example = divmod(chunk, job.examples)
    scratch = job.scratch.data + thread * job.scratch.stride
    for query in range(job.edges[example], job.edges[example + 1], LINE):
        line = _line_at(job, head, example, query)
        _mix_keys(job, line, _probabilities(job, line, scratch), job.values, job.outputs)


def attend_back(gradients: AttentionBackJob, chunk: int, thread: int) -> None:
    job = gradients.forward
    head, example = divmod(chunk, job.examples)
    scratch = job.scratch.data + thread * job.scratch.stride
    for row in range(job.edges[example], job.edges[example + 1]):
        for at in range(0, job.head_dim, LANES):
            store(_part(job, gradients.keys, row, head).data, at, splat(0.0))
            store(_part(job, gradients.values, row, head).data, at, splat(0.0))
    for query in range(job.edges[example], job.edges[example + 1], LINE):
        line = _line_at(job, head, example, query)
        probabilities = _probabilities(job, line, scratch)
        _mix_queries(job, line, probabilities, job.outputs, gradients.values)
        gradient = probabilities + line.keys * LINE
        _dot_products(job, line, job.values, job.outputs, scratch, gradient)
        _softmax_back(job, line, probabilities, gradient)
        _mix_keys(job, line, gradient, job.keys, gradients.queries)
        _mix_queries(job, line, gradient, job.queries, gradients.keys)
