"""Attention in the space of the latents, over a paged float16 cache that all heads share.

A page is laid out like a page of values in attention.py, and serves as the keys too. Queries and results lie head by
head, each head with a row for every token, as the products on either side want them.
"""

from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.attention import PAGE_TOKENS, QUERY_TILE, PageTables, mix_values
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, rotate
from shardctl.worker.engines.cpu.kernels.rowwise import softmax
from shardctl.worker.engines.cpu.simd.elementary import clamp
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, load_tile, store, store_tile
from shardctl.worker.engines.cpu.simd.vectors import fma, sum_of, zeros
from shardctl.worker.weights.stacked import LARGEST_FLOAT16


class LatentJob(NamedTuple):
    """The arguments of `store_latent` and `attend_latents`, for one layer."""

    batch: PageTables
    heads: int
    head_rows: int  # from one head's rows to the next one's
    latent_dim: int
    nope_dim: int
    rope_dim: int
    scale: float
    rope_table: RopeTable
    latents: Rows  # for each token its normalised latent and its key, padded with zeros to whole vectors
    projected: Rows  # for each token, the query of every head
    queries: Rows  # by head: the query in the latent's space, and its rotated part, padded likewise
    cache: Pointer
    scores: Rows  # scratch, with QUERY_TILE rows for each thread
    mixed: Rows  # likewise
    target: Rows  # by head


class CopyJob(NamedTuple):
    """The arguments of `copy_heads`, which moves the heads' parts of a token between the two orders."""

    heads: int
    width: int  # of one head's part
    source: Rows
    source_step: int  # from one head's part to the next one's, in elements
    target: Rows
    target_step: int


def copy_heads(job: CopyJob, row: int, thread: int) -> None:
    for head in range(job.heads):
        source = job.source.data + (row * job.source.stride + head * job.source_step)
        target = job.target.data + (row * job.target.stride + head * job.target_step)
        for column in range(job.width):
            target[column] = source[column]


def store_latent(job: LatentJob, row: int, thread: int) -> None:
    """For one token: rotate its key and that part of each query, and cache the latent and the key."""
    for head in range(job.heads):
        source = job.projected.data + (row * job.projected.stride + head * (job.nope_dim + job.rope_dim) + job.nope_dim)
        target = job.queries.data + ((head * job.head_rows + row) * job.queries.stride + job.latent_dim)
        rotate(source, target, job.rope_dim, job.rope_table, row)
    size = job.latents.stride
    latent = job.latents.data + row * size
    rotate(latent + job.latent_dim, latent + job.latent_dim, job.rope_dim, job.rope_table, row)
    index, slot = divmod(job.batch.positions[row], PAGE_TOKENS)
    page = job.cache + job.batch.pages[job.batch.starts[row] + index] * PAGE_TOKENS * size
    for at in range(0, size, LANES):
        store(page, at * PAGE_TOKENS + slot * LANES, clamp(load(latent, at), -LARGEST_FLOAT16, LARGEST_FLOAT16))


def attend_latents(job: LatentJob, chunk: int, thread: int) -> None:
    """One tile of the heads of one token. The last tile may run on into heads that do not exist."""
    row, tile = divmod(chunk, (job.heads + QUERY_TILE - 1) // QUERY_TILE)
    first_head = tile * QUERY_TILE
    size = job.latents.stride
    page_size = PAGE_TOKENS * size
    visible = job.batch.positions[row] + 1
    pages = (visible + PAGE_TOKENS - 1) // PAGE_TOKENS
    padded = pages * PAGE_TOKENS
    table = job.batch.pages + job.batch.starts[row]
    queries = job.queries.data + (first_head * job.head_rows + row) * size
    stride = job.scores.stride
    scores = job.scores.data + thread * QUERY_TILE * stride
    mixed = job.mixed.data + thread * QUERY_TILE * job.mixed.stride

    # The scores, for two tokens at a time. Here the lanes are dimensions, so each sum ends across them.
    for token in range(0, visible, 2):
        keys = job.cache + (table[token // PAGE_TOKENS] * page_size + token % PAGE_TOKENS * LANES)
        first = zeros(QUERY_TILE)
        second = zeros(QUERY_TILE)
        for at in range(0, size, LANES):
            factors = load_tile(queries + at, job.head_rows * size, QUERY_TILE)
            first = fma(load(keys, at * PAGE_TOKENS), factors, first)
            second = fma(load(keys, at * PAGE_TOKENS + LANES), factors, second)
        store_tile(mixed, 2 * LANES, first)
        store_tile(mixed + LANES, 2 * LANES, second)
        for member in range(QUERY_TILE):
            scores[member * stride + token] = sum_of(load(mixed, 2 * member * LANES))
            scores[member * stride + token + 1] = sum_of(load(mixed, (2 * member + 1) * LANES))

    members = min(QUERY_TILE, job.heads - first_head)
    for member in range(members):
        softmax(scores + member * stride, 0, 0, visible, padded, job.scale)
    mix_values(job.cache, page_size, job.latent_dim, table, 0, pages, scores, stride, mixed)
    for member in range(members):
        target = job.target.data + ((first_head + member) * job.head_rows + row) * job.target.stride
        for at in range(0, job.latent_dim, LANES):
            store(target, at, load(mixed, member * job.latent_dim + at) / scores[member * stride + padded])
