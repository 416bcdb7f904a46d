"""What a step costs in memory and in passes over the weights."""

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.models.spec import MAX_PAGE_TOKENS
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Span
from tests.exhaustive import exhaustive
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens

matrices = pytest.importorskip("shardctl.worker.engines.mlx.matrices", exc_type=ImportError)

# Layers, keys and values, heads, dimensions, bytes.
TOKEN_BYTES = 4 * 2 * 2 * 16 * 2


def test_a_ragged_step_is_one_pass_and_only_sampled_rows_meet_the_head(monkeypatch):
    rows, multiply = [], matrices.FloatMatrix.multiply
    with Pipeline(describe(REFERENCE / "tiny" / "mistral", "f32"), engine="mlx") as pipeline:
        pipeline.step({0: some_tokens(9), 1: some_tokens(4)})
        monkeypatch.setattr(matrices.FloatMatrix, "multiply", lambda self, x: rows.append(len(x)) or multiply(self, x))
        pipeline.step({0: [1], 2: some_tokens(10), 3: [], 1: [2]}, [0, 11])
    assert rows == [12] * 4 * 4 + [2]


@exhaustive
def test_the_cache_takes_16_bits_and_gives_back_unused_pages(active_bytes):
    with Pipeline(describe(TINY, "f32"), engine="mlx") as pipeline:
        empty = active_bytes()
        pipeline.prefill(0, some_tokens(250))
        assert active_bytes() - empty == pytest.approx(256 * TOKEN_BYTES, abs=1000)
        pipeline.each("fork", 1, 0, 20)
        pipeline.each("truncate", 0, 40)
        pipeline.step({2: [1]})
        assert active_bytes() - empty == pytest.approx((64 + 32 + 32) * TOKEN_BYTES, abs=1000)


def test_a_token_is_written_in_place():
    def address():
        return np.asarray(pipeline.shards[0]._open().cache._states[0].pages[0].array).ctypes.data

    with Pipeline(describe(TINY, "f16"), engine="mlx") as pipeline:
        pipeline.prefill(0, some_tokens(40))
        before = address()
        pipeline.step({0: [1]})
        assert address() == before


def test_a_full_cache_refuses_more():
    model = replace(describe(TINY, "f32"), kv_tokens=0)
    shard = load(model, 0, 1, "mlx")
    for handle in range(Limits().sequences * MAX_PAGE_TOKENS // 256):
        shard.forward([Span(handle, 0, 256)], np.ones(256, np.int32), [])
    with pytest.raises(ValueError, match="cache is full"):
        shard.forward([Span(99, 0, 1)], np.ones(1, np.int32), [])
    assert 99 not in shard.lengths()


def test_a_hidden_state_may_be_too_large_for_float16():
    shard, hidden = load(describe(TINY, "f16"), 2, 4, "mlx"), np.ones((1, 64), np.float32)
    hidden[0, 0] = 1e6
    assert np.isfinite(shard.forward([Span(0, 0, 1)], hidden, [0])).all()
