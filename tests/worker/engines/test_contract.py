"""What every engine must do."""

import numpy as np
import pytest

from shardctl.shared.models.spec import MAX_LOGIT_ROWS, MAX_SEQUENCES, MAX_STEP_TOKENS
from shardctl.shared.protocol.steps import Span
from tests.models import TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens


@pytest.fixture
def tiny(engine):
    with Pipeline(describe(TINY, "f32"), engine=engine) as pipeline:
        yield pipeline


def test_a_fork_and_its_parent_go_separate_ways(tiny):
    prefix, left, right = some_tokens(41), some_tokens(30, 1), some_tokens(30, 2)
    tiny.prefill(0, prefix + some_tokens(9, 3))
    tiny.each("fork", 1, 0, 41)
    tiny.each("truncate", 0, 41)
    first_halves = tiny.step({0: left[:15], 1: right[:15]})
    second_halves = tiny.step({1: right[15:], 0: left[15:]})
    assert tiny.shards[0].lengths() == {0: 71, 1: 71}
    np.testing.assert_allclose([*first_halves[:15], *second_halves[15:]], tiny.feed(2, prefix + left)[41:], atol=0.01)
    np.testing.assert_allclose([*first_halves[15:], *second_halves[:15]], tiny.feed(3, prefix + right)[41:], atol=0.01)


def test_only_the_rows_asked_for_get_logits(tiny):
    tokens = some_tokens(20)
    np.testing.assert_allclose(tiny.step({0: tokens}, [3, 19]), tiny.step({1: tokens})[[3, 19]], atol=0.01)
    assert tiny.step({2: tokens}, []).shape == (0, 288)


def test_inputs_may_be_unaligned_and_read_only(engine):
    with Pipeline(describe(TINY, "f32"), (2,), engine=engine) as pipeline:
        values = np.array(some_tokens(5), np.int32)
        for shard in pipeline.shards:
            unaligned = np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
            values = shard.forward([Span(0, 0, 5)], unaligned, range(5)).copy()
        np.testing.assert_array_equal(values, pipeline.feed(1, some_tokens(5)))


def test_the_cache_holds_what_it_promises_however_ragged(engine):
    """Every length wastes nearly a page, and every sequence is replaced by a fork while the cache is full."""
    lengths = [33] * MAX_SEQUENCES
    with Pipeline(describe(TINY, "f32", kv_tokens=sum(lengths)), engine=engine) as pipeline:
        for handle, length in enumerate(lengths):
            pipeline.prefill(handle, some_tokens(length, handle))
        for handle, length in enumerate(lengths):
            pipeline.each("fork", 100 + handle, handle, length - 2)
            pipeline.each("free", handle)
            pipeline.prefill(100 + handle, [1, 2])
        assert list(pipeline.shards[0].lengths().values()) == lengths


def ids(count, value=1):
    return np.full(count, value, np.int32)


MISUSE = {
    "unknown handle": lambda shard: shard.forward([Span(9, 10, 1)], ids(1), []),
    "gap": lambda shard: shard.forward([Span(0, 11, 1)], ids(1), []),
    "overlap": lambda shard: shard.forward([Span(0, 9, 1)], ids(1), []),
    "restart": lambda shard: shard.forward([Span(0, 0, 1)], ids(1), []),
    "good span, then bad": lambda shard: shard.forward([Span(0, 10, 1), Span(1, 5, 1)], ids(2), []),
    "one sequence twice": lambda shard: shard.forward([Span(0, 10, 1), Span(0, 10, 1)], ids(2), []),
    "negative count": lambda shard: shard.forward([Span(1, 0, 2), Span(0, 10, -1)], ids(1), []),
    "token too high": lambda shard: shard.forward([Span(0, 10, 1)], ids(1, 288), []),
    "token negative": lambda shard: shard.forward([Span(0, 10, 1)], ids(1, -1), []),
    "too few inputs": lambda shard: shard.forward([Span(0, 10, 2)], ids(1), []),
    "hidden states": lambda shard: shard.forward([Span(0, 10, 1)], np.zeros((1, 64), np.float32), []),
    "past the context": lambda shard: shard.forward([Span(0, 10, 247)], ids(247), []),
    "step too large": lambda shard: shard.forward([Span(1, 0, MAX_STEP_TOKENS), Span(2, 0, 1)], ids(257), []),
    "too many logits": lambda shard: shard.forward([Span(1, 0, 100)], ids(100), range(MAX_LOGIT_ROWS + 1)),
    "no such row": lambda shard: shard.forward([Span(0, 10, 1)], ids(1), [1]),
    "cache full": lambda shard: shard.forward([Span(handle, 0, 1) for handle in range(1, 257)], ids(256), []),
    "fork of nothing": lambda shard: shard.fork(1, 9, 0),
    "fork too long": lambda shard: shard.fork(1, 0, 11),
    "fork onto itself": lambda shard: shard.fork(0, 0, 5),
    "truncate to more": lambda shard: shard.truncate(0, 11),
    "free of nothing": lambda shard: shard.free(9),
}


@pytest.mark.parametrize("misuse", MISUSE)
def test_misuse_raises_and_changes_nothing(tiny, misuse):
    tokens = some_tokens(12)
    tiny.prefill(0, tokens[:10])
    with pytest.raises(ValueError, match=r"\w"):
        MISUSE[misuse](tiny.shards[0])
    assert tiny.shards[0].lengths() == {0: 10}
    np.testing.assert_allclose(tiny.feed(0, tokens[10:]), tiny.feed(1, tokens)[10:], atol=0.01)


def test_a_closed_shard_refuses_work(tiny):
    tiny.each("close")
    with pytest.raises(ValueError, match="closed"):
        tiny.shards[0].forward([Span(0, 0, 1)], ids(1), [0])


def test_progress_runs_to_its_end(engine):
    reports = []
    load(describe(TINY, "f32"), engine=engine, on_progress=reports.append).close()
    for phase in {"loading"} | {report.phase for report in reports}:
        done = [report.done / report.total for report in reports if report.phase == phase]
        assert done == sorted(done)
        assert done[0] < done[-1] == 1
