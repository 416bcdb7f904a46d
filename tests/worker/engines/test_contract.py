"""What every engine must do."""

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Span
from tests.engines import ENGINES
from tests.models import TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens


@pytest.fixture
def tiny(engine):
    with Pipeline(describe(TINY, "f32"), engine=engine) as pipeline:
        yield pipeline


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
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
    lengths = [33] * Limits().sequences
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


def forward(spans, inputs, logit_rows=()):
    return lambda shard: shard.forward([Span(*span) for span in spans], inputs, logit_rows)


# Each is tried on a shard whose sequence 0 has 10 tokens, and has the words that must name it.
MISUSE = {
    "unknown handle": (forward([(9, 10, 1)], ids(1)), "does not continue its sequence, which has 0 tokens"),
    "gap": (forward([(0, 11, 1)], ids(1)), "start=11.* does not continue its sequence, which has 10 tokens"),
    "overlap": (forward([(0, 9, 1)], ids(1)), "start=9.* does not continue its sequence, which has 10 tokens"),
    "restart": (forward([(0, 0, 1)], ids(1)), "start=0.* does not continue its sequence, which has 10 tokens"),
    "good span, then bad": (forward([(0, 10, 1), (1, 5, 1)], ids(2)), "handle=1.* does not continue"),
    "one sequence twice": (forward([(0, 10, 1), (0, 10, 1)], ids(2)), "two spans of one sequence"),
    "negative count": (forward([(1, 0, 2), (0, 10, -1)], ids(1)), "count=-1.* does not continue"),
    "token too high": (forward([(0, 10, 1)], ids(1, 288)), "outside the vocabulary of 288"),
    "token negative": (forward([(0, 10, 1)], ids(1, -1)), "outside the vocabulary of 288"),
    "too few inputs": (forward([(0, 10, 2)], ids(1)), r"needs int32 inputs of shape \(2,\), not int32 \(1,\)"),
    "hidden states": (forward([(0, 10, 1)], np.zeros((1, 64), np.float32)), "needs int32 inputs .* not float32"),
    "past the context": (forward([(0, 10, 247)], ids(247)), "runs past the context of 256 tokens"),
    "step too large": (forward([(1, 0, 256), (2, 0, 1)], ids(257)), "may have 256 tokens, not 257"),
    "too many logits": (forward([(1, 0, 100)], ids(100), range(65)), "may sample 64 rows, not 65"),
    "no such row": (forward([(0, 10, 1)], ids(1), [1]), "has 1 rows, but logits are wanted for a row outside them"),
    "cache full": (forward([(handle, 0, 1) for handle in range(1, 257)], ids(256)), "it holds 64 sequences"),
    "fork of nothing": (lambda shard: shard.fork(1, 9, 0), "no sequence 9"),
    "fork too long": (lambda shard: shard.fork(1, 0, 11), "sequence 0 has 10 tokens, not 11"),
    "fork onto itself": (lambda shard: shard.fork(0, 0, 5), "sequence 0 exists already"),
    "truncate to more": (lambda shard: shard.truncate(0, 11), "sequence 0 has 10 tokens, not 11"),
    "free of nothing": (lambda shard: shard.free(9), "no sequence 9"),
}


def test_misuse_is_named_and_changes_nothing(tiny, subtests):
    tokens = some_tokens(12)
    expected = tiny.feed(1, tokens)[10:]
    tiny.each("free", 1)
    for name, (misuse, words) in MISUSE.items():
        with subtests.test(name):
            tiny.prefill(0, tokens[:10])
            with pytest.raises(ValueError, match=words):
                misuse(tiny.shards[0])
            assert tiny.shards[0].lengths() == {0: 10}
            np.testing.assert_allclose(tiny.feed(0, tokens[10:]), expected, atol=0.01)
        tiny.each("free", 0)


def test_a_shard_takes_its_limits_from_its_spec(engine, tiny):
    tokens, limits = some_tokens(300), Limits(step_tokens=300, sampled_rows=80, sequences=2)
    model = replace(describe(TINY, "f32"), context=300)
    with Pipeline(model, engine=engine, limits=limits) as pipeline:
        logits = pipeline.step({0: tokens}, range(80))
        np.testing.assert_allclose(logits, tiny.feed(0, tokens[:80]), atol=0.01)
        with pytest.raises(ValueError, match="it holds 2 sequences"):
            pipeline.step({1: [1], 2: [1]})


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
