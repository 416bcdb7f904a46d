"""The phases of latent attention."""

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import LatentAttention
from shardctl.shared.models.blocks.latent_attention import LATENT_NORM_EPS
from shardctl.worker.engines.cpu.formats import Rows, whole_groups
from shardctl.worker.engines.cpu.jobs import Pointer, scalar
from shardctl.worker.engines.cpu.kernels.attention import QUERY_TILE
from shardctl.worker.engines.cpu.kernels.latent_attention import (
    CopyJob,
    LatentJob,
    attend_latents,
    copy_heads,
    store_latent,
)
from shardctl.worker.engines.cpu.kernels.products import ProductJob, RowGroups, multiply
from shardctl.worker.engines.cpu.kernels.rowwise import EncodeJob, encode
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace


def latent_attention(
    space: Workspace,
    block: LatentAttention,
    weights: MappedWeights,
    gain: Pointer,
    cache: NDArray[np.float16],
    outputs: Rows,
) -> Phases:
    batch = space.batch
    heads = block.heads
    tiles = -(-heads // QUERY_TILE)
    head_rows = space.max_rows

    def by_head(name: str, width: int) -> Rows:
        return space.floats(name, width, tiles * QUERY_TILE * head_rows)

    latents = space.floats("latents", block.cached_dim)
    projected = space.floats("latent queries", heads * block.query_dim)
    rope_table, tabulation = space.rope_table(block.rope, block.rope_dim)
    yield from tabulation
    yield from _project(space, block, weights, gain, latents, projected)

    unrotated = by_head("unrotated queries", whole_groups(block.nope_dim))
    queries = by_head("absorbed queries", block.cached_dim)
    spread = CopyJob(heads, block.nope_dim, projected, block.query_dim, unrotated, head_rows * unrotated.stride)
    yield Phase(copy_heads, spread, batch.rows)
    yield from _multiply_heads(space, heads, weights, "key_up", unrotated, queries)

    mixed_latents = by_head("mixed latents", whole_groups(block.latent_dim))
    job = LatentJob(
        batch=batch.page_tables(None),
        heads=heads,
        head_rows=head_rows,
        latent_dim=block.latent_dim,
        nope_dim=block.nope_dim,
        rope_dim=block.rope_dim,
        scale=float(block.scale),
        rope_table=rope_table,
        latents=latents,
        projected=projected,
        queries=queries,
        cache=Pointer(cache),
        scores=space.scores(),
        mixed=space.floats("mixed", whole_groups(block.latent_dim), space.threads * QUERY_TILE),
        target=mixed_latents,
    )
    yield Phase(store_latent, job, batch.rows)
    yield Phase(attend_latents, job, batch.rows_times(tiles))

    values = by_head("head values", block.value_dim)
    attended = space.floats("attended", whole_groups(heads * block.value_dim))
    yield from _multiply_heads(space, heads, weights, "value_up", mixed_latents, values)
    gather = CopyJob(heads, block.value_dim, values, head_rows * values.stride, attended, block.value_dim)
    yield Phase(copy_heads, gather, batch.rows)
    yield from space.encode(attended, weights, "output")
    yield from space.project_out(weights, "output", outputs)


def _project(
    space: Workspace, block: LatentAttention, weights: MappedWeights, gain: Pointer, latents: Rows, queries: Rows
) -> Phases:
    if block.query_rank:
        narrow = space.floats("query latents", whole_groups(block.query_rank))
        yield from space.project_in(weights, gain, {"latent": latents, "query_down": narrow})
        yield space.normalise_heads(narrow, 1, block.query_rank, weights.vector("query_norm"), LATENT_NORM_EPS)
        yield from space.encode(narrow, weights, "query")
        yield from space.project(weights, "query", queries)
    else:
        yield from space.project_in(weights, gain, {"latent": latents, "query": queries})
    yield space.normalise_heads(latents, 1, block.latent_dim, weights.vector("latent_norm"), LATENT_NORM_EPS)


def _multiply_heads(
    space: Workspace, heads: int, weights: MappedWeights, name: str, source: Rows, target: Rows
) -> Phases:
    """Each head's rows times its own matrix."""
    matrices = weights.matrix(name)
    rows = space.batch.rows
    inputs = space.inputs(matrices, heads * space.max_rows)
    yield Phase(encode, EncodeJob(source, inputs, matrices.columns, heads, space.max_rows), rows)
    groups = RowGroups(
        total=heads,
        busy=Pointer(np.arange(heads)),
        first_rows=Pointer(np.arange(heads) * space.max_rows),
        row_counts=rows,
        count_stride=0,
    )
    job = ProductJob(matrices, inputs, target, groups, accumulate=False)
    yield Phase(multiply, job, scalar(heads * ((matrices.panels // heads + 1) // 2)))
    if name in weights.low_rank:
        yield from space.add_low_rank(weights.low_rank[name], source, target)
