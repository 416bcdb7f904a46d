"""Causal attention over a paged float16 cache.

A page of keys is two panels whose lanes are tokens, and a page of values is panels whose lanes are dimensions, so both
halves of attention are ordinary matrix products. The queries of one key-value head lie together, token by token: a tile
of them shares every load, whether they are the heads of one token or come from several.
"""

from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.products import add_products
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, rotate
from shardctl.worker.engines.cpu.kernels.rowwise import softmax
from shardctl.worker.engines.cpu.simd.elementary import clamp, exp
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, scatter_halves, store, store_tile
from shardctl.worker.engines.cpu.simd.vectors import lane, splat, zeros
from shardctl.worker.weights.stacked import LARGEST_FLOAT16

PAGE_TOKENS = 2 * LANES
QUERY_TILE = 4


class PageTables(NamedTuple):
    """Where the rows of a step stand in their sequences, and those in one pool of pages."""

    rows: Pointer  # their number
    positions: Pointer  # for each row
    starts: Pointer  # for each row, where its sequence's first page is in `pages`, or was before a window passed it
    pages: Pointer  # those of each sequence, one sequence after another


class QueryTiles(NamedTuple):
    """The runs of queries that are computed together."""

    total: Pointer
    starts: Pointer  # the first query of each, and then the number of queries


class AttentionJob(NamedTuple):
    """The arguments of `store_kv` and `attend`, for one layer."""

    batch: PageTables
    tiles: QueryTiles
    kv_heads: int
    group: int  # query heads for each key-value head
    head_dim: int
    window: int  # the most tokens that a query sees up to its own
    last_seen: Pointer  # for each row, its own position, or a later one in a picture
    scale: float
    sinks: Pointer  # for each query head; minus infinity if there are none
    stores_kv: bool  # false if another layer has filled the cache, and `projected` has only queries
    projected: Rows  # queries, keys and values, as the matrix product leaves them
    rope_table: RopeTable
    queries: Rows  # a row for each key-value head
    keys: Rows  # the cache: a row of pages for each key-value head
    values: Rows  # likewise
    scores: Rows  # scratch, with QUERY_TILE rows for each thread
    mixed: Rows  # likewise, for the weighted sums of values
    target: Rows  # the outputs of all heads, with a row for each token


def store_kv(job: AttentionJob, chunk: int, thread: int) -> None:
    """For one key-value head of one token: rotate the queries and the key, and cache the key and the value."""
    head, row = divmod(chunk, job.batch.rows[0])
    size = job.head_dim
    projected = job.projected.data + row * job.projected.stride
    queries = job.queries.data + (head * job.queries.stride + row * job.group * size)
    for member in range(job.group):
        rotate(projected + (head * job.group + member) * size, queries + member * size, size, job.rope_table, row)
    if not job.stores_kv:
        return
    key = projected + (job.kv_heads * job.group + head) * size
    value = key + job.kv_heads * size
    rotate(key, key, size, job.rope_table, row)

    index, slot = divmod(job.batch.positions[row], PAGE_TOKENS)
    page = head * job.keys.stride + job.batch.pages[job.batch.starts[row] + index] * PAGE_TOKENS * size
    key_lane = job.keys.data + (page + slot // LANES * LANES * size + slot % LANES)
    for at in range(0, size, LANES):
        scatter_halves(key_lane + at * LANES, LANES, clamp(load(key, at), -LARGEST_FLOAT16, LARGEST_FLOAT16))
        saturated = clamp(load(value, at), -LARGEST_FLOAT16, LARGEST_FLOAT16)
        store(job.values.data, page + at * PAGE_TOKENS + slot * LANES, saturated)


@inline
def mix_values(
    values: Pointer,
    page_size: int,
    size: int,
    table: Pointer,
    first_page: int,
    end_page: int,
    scores: Pointer,
    stride: int,
    mixed: Pointer,
) -> None:
    """For a tile of queries, add up the first `size` dimensions of the values in those pages, by their weights."""
    for index in range(first_page, end_page):
        page = values + table[index] * page_size
        ahead = values + table[min(index + 1, end_page - 1)] * page_size
        weights = scores + index * PAGE_TOKENS
        for dimension in range(0, size, LANES):
            at = dimension * PAGE_TOKENS
            totals = load_tile(mixed + dimension, size, QUERY_TILE) if index > first_page else zeros(QUERY_TILE)
            totals = add_products(page + at, PAGE_TOKENS, weights, stride, totals, QUERY_TILE, ahead + at, 1)
            store_tile(mixed + dimension, size, totals)


def attend(job: AttentionJob, chunk: int, thread: int) -> None:
    """One tile of the queries of one key-value head."""
    batch = job.batch
    size = job.head_dim
    stride = job.scores.stride
    head, tile = divmod(chunk, job.tiles.total[0])
    first, end = job.tiles.starts[tile], job.tiles.starts[tile + 1]
    last_row = (end - 1) // job.group
    table = batch.pages + batch.starts[last_row]
    pages = job.last_seen[last_row] // PAGE_TOKENS + 1
    keys = job.keys.data + head * job.keys.stride
    values = job.values.data + head * job.values.stride
    queries = job.queries.data + (head * job.queries.stride + first * size)
    scores = job.scores.data + thread * QUERY_TILE * stride
    mixed = job.mixed.data + thread * QUERY_TILE * size
    page_size = PAGE_TOKENS * size
    padded = pages * PAGE_TOKENS
    first_page = max(batch.positions[first // job.group] + 1 - job.window, 0) // PAGE_TOKENS

    # The scores: each query times each key.
    for index in range(first_page, pages):
        page = keys + table[index] * page_size
        ahead = keys + table[index + 1] * page_size if index + 1 < pages else values + table[first_page] * page_size
        for slot in range(0, PAGE_TOKENS, LANES):
            at = slot * size
            dots = add_products(page + at, size, queries, size, zeros(QUERY_TILE), QUERY_TILE, ahead + at, 1)
            store_tile(scores + (index * PAGE_TOKENS + slot), stride, dots)

    # Their softmax, which is not yet divided by its sum.
    for query in range(first, end):
        row = query // job.group
        own = scores + (query - first) * stride
        first_visible = batch.positions[row] + 1 - job.window
        peak = softmax(own, first_page * PAGE_TOKENS, first_visible, job.last_seen[row] + 1, padded, job.scale)
        own[padded] += lane(exp(splat(job.sinks[head * job.group + query % job.group]) - peak * job.scale), 0)

    mix_values(values, page_size, size, table, first_page, pages, scores, stride, mixed)

    # The division.
    for query in range(first, end):
        row, member = divmod(query, job.group)
        target = job.target.data + (row * job.target.stride + (head * job.group + member) * size)
        total = scores[(query - first) * stride + padded]
        for at in range(0, size, LANES):
            store(target, at, load(mixed, (query - first) * size + at) / total)
