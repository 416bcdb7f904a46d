"""Attention in both directions, within each segment of a step's rows.

A lane is one query, so the softmax needs no sum across lanes, and heads and segments may have any size. Keys are taken
in blocks that stay in the first-level cache, counted from their segment's start, with a running maximum and sum.
"""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.simd.elementary import exp2
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import gather, load, load_tile, splat_column, store, store_tile
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT, TILES_PAIR_UP
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, maximum, splat, zeros

# The queries that share each load of a key. Scratch is in lines of so many floats, one for each query.
LINE = 2 * LANES
# The queries of a chunk. They take turns with each block of keys, which thus comes from memory only once for all.
CHUNK_QUERIES = 4 * LINE
BLOCK_KEYS = 128
# The lines whose sums are kept in registers at once.
_HEIGHT = TILE_HEIGHT if TILES_PAIR_UP else TILE_HEIGHT // 2
_LOG2_E = math.log2(math.e)


class QueryRuns(NamedTuple):
    """The runs of up to `CHUNK_QUERIES` rows into which a step's segments are cut."""

    total: Pointer
    first_rows: Pointer  # of each run
    segment_starts: Pointer  # for each run, the first row of its segment
    segment_ends: Pointer


class EncoderAttentionJob(NamedTuple):
    """The arguments of `group_by_head` and `attend`."""

    runs: QueryRuns
    heads: int
    head_dim: int
    padded_dim: int  # `head_dim` in whole vectors
    scale: float
    projected: Rows  # the queries of all heads, then their keys, and then their values
    keys: Rows  # a row for each head, which holds `padded_dim` floats for each token
    values: Rows  # likewise
    scratch: Rows  # a row of `scratch_floats` for each thread
    target: Rows


def scratch_floats(padded_dim: int) -> int:
    """A block's scores, and then the state of each line of queries: see `_state`."""
    return BLOCK_KEYS * LINE + CHUNK_QUERIES * (2 * padded_dim + 2)


@inline
def _state(job: EncoderAttentionJob, scores: Pointer, query: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """For the line that begins with that query of a chunk: the queries, the mixed values, the maxima and the sums."""
    queries = scores + (BLOCK_KEYS * LINE + query * (2 * job.padded_dim + 2))
    mixed = queries + job.padded_dim * LINE
    peaks = mixed + job.padded_dim * LINE
    return queries, mixed, peaks, peaks + LINE


def group_by_head(job: EncoderAttentionJob, run: int, thread: int) -> None:
    """Copy the keys and values of a run to where each head's lie together. Their padding is never used."""
    width = job.heads * job.head_dim
    first_row = job.runs.first_rows[run]
    end_row = min(first_row + CHUNK_QUERIES, job.runs.segment_ends[run])
    for head in range(job.heads):
        keys = job.keys.data + head * job.keys.stride
        values = job.values.data + head * job.values.stride
        for row in range(first_row, end_row):
            key = job.projected.data + (row * job.projected.stride + width + head * job.head_dim)
            for at in range(0, job.head_dim, LANES):
                store(keys, row * job.padded_dim + at, load(key, at))
                store(values, row * job.padded_dim + at, load(key, width + at))


@inline
def _add_lines(
    lines: Pointer, count: int, factors: Pointer, step: int, stride: int, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """Add up lines, each times its factors. Those are `step` apart from line to line, and `stride` from sum to sum."""
    for line in range(count):
        column = splat_column(factors + line * step, stride, _HEIGHT)
        low = fma(load(lines, line * LINE), column, low)
        high = fma(load(lines, line * LINE + LANES), column, high)
    return low, high


@inline
def _weigh(scores: Pointer, count: int, peaks: Pointer, sums: Pointer) -> Floats:
    """Turn a vector of queries' scores into weights. Return the factor by which their earlier weights shrink."""
    earlier = load(peaks, 0)
    peak = earlier
    for key in range(count):
        peak = maximum(load(scores, key * LINE), peak)
    total = splat(0.0)
    for key in range(count):
        weights = exp2(load(scores, key * LINE) - peak)
        store(scores, key * LINE, weights)
        total += weights
    shrink = exp2(earlier - peak)
    store(peaks, 0, peak)
    store(sums, 0, fma(load(sums, 0), shrink, total))
    return shrink


@inline
def _attend_to_block(
    job: EncoderAttentionJob, scores: Pointer, query: int, keys: Pointer, values: Pointer, count: int
) -> None:
    """One line of queries against `count` keys. The last tile of keys or of dimensions runs on, and is not used."""
    size = job.padded_dim
    queries, mixed, peaks, sums = _state(job, scores, query)
    for key in range(0, count, _HEIGHT):
        low, high = _add_lines(queries, job.head_dim, keys + key * size, 1, size, zeros(_HEIGHT), zeros(_HEIGHT))
        store_tile(scores + key * LINE, LINE, low)
        store_tile(scores + (key * LINE + LANES), LINE, high)
    low_shrink = _weigh(scores, count, peaks, sums)
    high_shrink = _weigh(scores + LANES, count, peaks + LANES, sums + LANES)
    for dimension in range(0, job.head_dim, _HEIGHT):
        tile = mixed + dimension * LINE
        low = load_tile(tile, LINE, _HEIGHT) * low_shrink
        high = load_tile(tile + LANES, LINE, _HEIGHT) * high_shrink
        low, high = _add_lines(scores, count, values + dimension, size, 1, low, high)
        store_tile(tile, LINE, low)
        store_tile(tile + LANES, LINE, high)


@inline
def _begin(job: EncoderAttentionJob, scores: Pointer, query: int, source: Pointer) -> None:
    """Transpose a line of queries, scaled so that their scores are powers of 2."""
    stride = job.projected.stride
    queries, mixed, peaks, sums = _state(job, scores, query)
    for half in range(0, LINE, LANES):
        for dimension in range(job.head_dim):
            column = gather(source + (half * stride + dimension), stride)
            store(queries, dimension * LINE + half, column * (job.scale * _LOG2_E))
        for dimension in range(job.padded_dim):
            store(mixed, dimension * LINE + half, splat(0.0))
        store(peaks, half, splat(-math.inf))
        store(sums, half, splat(0.0))


@inline
def _finish(job: EncoderAttentionJob, scores: Pointer, query: int, target: Pointer, rows: int) -> None:
    """Divide a line's mixed values by their sums, and write them out as rows."""
    _, mixed, _, sums = _state(job, scores, query)
    for half in range(0, LINE, LANES):
        inverse = 1.0 / load(sums, half)
        for at in range(half, job.head_dim * LINE, LINE):
            store(mixed, at, load(mixed, at) * inverse)
    whole = job.head_dim // LANES * LANES
    for row in range(rows):
        own = target + row * job.target.stride
        for dimension in range(0, whole, LANES):
            store(own, dimension, gather(mixed + (dimension * LINE + row), LINE))
        for dimension in range(whole, job.head_dim):
            own[dimension] = mixed[dimension * LINE + row]


def attend(job: EncoderAttentionJob, chunk: int, thread: int) -> None:
    """One run of the queries of one head."""
    head, run = divmod(chunk, job.runs.total[0])
    first_row = job.runs.first_rows[run]
    end = job.runs.segment_ends[run]
    rows = min(CHUNK_QUERIES, end - first_row)
    scores = job.scratch.data + thread * job.scratch.stride
    source = job.projected.data + head * job.head_dim
    target = job.target.data + head * job.head_dim
    for query in range(0, rows, LINE):
        _begin(job, scores, query, source + (first_row + query) * job.projected.stride)
    for key in range(job.runs.segment_starts[run], end, BLOCK_KEYS):
        keys = job.keys.data + (head * job.keys.stride + key * job.padded_dim)
        values = job.values.data + (head * job.values.stride + key * job.padded_dim)
        for query in range(0, rows, LINE):
            _attend_to_block(job, scores, query, keys, values, min(BLOCK_KEYS, end - key))
    for query in range(0, rows, LINE):
        _finish(job, scores, query, target + (first_row + query) * job.target.stride, min(LINE, rows - query))
