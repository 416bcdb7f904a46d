"""The phases of attention."""

import math

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention
from shardctl.worker.engines.common.pictures import looks_ahead
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import GateJob, gate_each
from shardctl.worker.engines.cpu.kernels.attention import QUERY_TILE, AttentionJob, attend, store_kv
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace, constants


def attention(
    space: Workspace, block: Attention, weights: MappedWeights, gain: Pointer, cache: NDArray[np.float16], outputs: Rows
) -> Phases:
    batch = space.batch
    model = space.spec.model
    size = block.heads * block.head_dim
    projected = space.floats("qkv", (block.heads + 2 * block.kv_heads) * block.head_dim)
    attended = space.floats("attended", size)
    targets = {"qkv": projected}
    if block.output_gate:
        targets["output_gate"] = space.floats("output gates", size)
    rope_table, tabulation = space.rope_table(block.rope, block.head_dim)
    yield from tabulation
    yield from space.project_in(weights, gain, targets)
    yield from _normalise_heads(space, block, weights, projected)

    keys, values = (Rows(Pointer(half), half[0].size) for half in cache)
    tiling = batch.tiling(block)
    job = AttentionJob(
        batch=batch.page_tables(block.held_window(model.context)),
        tiles=tiling.tiles,
        kv_heads=block.kv_heads,
        group=block.group,
        head_dim=block.head_dim,
        window=block.window or model.architecture.max_context,
        last_seen=batch.last_seen() if looks_ahead(space.spec, block) else batch.positions,
        scale=float(block.scale),
        sinks=weights.vector("sinks") if block.sinks else constants(-math.inf, block.heads),
        stores_kv=block.kv_layer is None,
        projected=projected,
        rope_table=rope_table,
        queries=space.floats("queries", (space.max_rows * block.group + QUERY_TILE) * block.head_dim, block.kv_heads),
        keys=keys,
        values=values,
        scores=space.scores(),
        mixed=space.floats("mixed", block.head_dim, space.threads * QUERY_TILE),
        target=attended,
    )
    yield Phase(store_kv, job, batch.rows_times(block.kv_heads))
    yield Phase(attend, job, tiling.chunks)
    if block.output_gate:
        yield Phase(gate_each, GateJob(targets["output_gate"], attended, size), batch.rows)
    yield from space.encode(attended, weights, "output")
    yield from space.project_out(weights, "output", outputs)


def _normalise_heads(space: Workspace, block: Attention, weights: MappedWeights, projected: Rows) -> Phases:
    size = block.head_dim
    if block.qk_norm:
        yield space.normalise_heads(projected, block.heads, size, weights.vector("query_norm"))
    if block.kv_layer is not None:
        return
    keys = projected.from_column(block.heads * size)
    if block.qk_norm:
        yield space.normalise_heads(keys, block.kv_heads, size, weights.vector("key_norm"))
    if block.value_norm:
        yield space.normalise_heads(keys.from_column(block.kv_heads * size), block.kv_heads, size, constants(1, size))
