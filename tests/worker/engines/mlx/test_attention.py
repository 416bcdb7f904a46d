"""What mlx-lm's layers may ask of attention over a ragged batch."""

import pytest

from shardctl.shared.errors import ModelError
from shardctl.worker.engines.common.pictures import NO_PICTURES


@pytest.mark.parametrize("name", ["mask", "sinks"])
def test_what_cannot_be_applied_is_refused(name):
    import mlx.core as mx

    from shardctl.worker.engines.mlx.batch import RaggedBatch
    from shardctl.worker.engines.mlx.delegated.attention import LayerCache, _attention

    heads = mx.ones((1, 2, 1, 8))
    cache = LayerCache(RaggedBatch([], cache=None, pictures=NO_PICTURES), layer=0, window=8)
    options = {"mask": None, "sinks": None} | {name: mx.zeros(2)}
    with pytest.raises(ModelError, match=f"takes {name}, which"):
        _attention(heads, heads, heads, cache=cache, scale=1.0, **options)
