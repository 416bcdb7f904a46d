"""Attention in one pass over a paged float16 cache, in which a page holds its tokens one after another.

A token has the keys of all heads and then their values or, in latent attention, its latent and then its rotated key.
The query heads that share a key are computed together, so that it is read once. A small batch cannot fill a GPU that
way, so there each row's tokens are split into stretches, whose results are merged.
"""

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.worker.engines.tinygrad.kernels.attention import plain, tensor_cores
from shardctl.worker.engines.tinygrad.kernels.attention.heads import Heads
from shardctl.worker.engines.tinygrad.kernels.attention.stretches import Results, merge
from shardctl.worker.engines.tinygrad.kernels.spans import Visibility
from shardctl.worker.engines.tinygrad.language import Array, features_of


def attend(
    queries: Array, cache: Array, seen: Visibility, block: Attention | LatentAttention, sinks: Array | None = None
) -> Array:
    """The cache already holds the batch's own tokens."""
    heads = Heads.of(block)
    queries = queries.reshape(queries.shape[0], heads.queries, -1)
    results = Results.for_batch(queries, 2 * heads.value_words, seen.window)
    if features_of(queries.device).has_tensor_cores and tensor_cores.fit(heads):
        return tensor_cores.attend(results, queries, cache, seen, sinks, heads)
    plain.attend_rows(results, queries, cache, seen, sinks, heads)
    return merge(results)
