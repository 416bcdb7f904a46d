"""Nothing but the tokens of a sequence decides any bit of its logits."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardctl.shared.protocol.steps import Span
from tests.exhaustive import exhaustive, quick_among
from tests.models import REFERENCE, SMOL, allowed_cuts, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens

TOKENS = some_tokens(150)
MODELS = [("tiny/llama", dtype) for dtype in ("f32", "f16", "bf16", "q8", "q4")]
MODELS += [
    ("tiny/mixtral", "f32"),
    ("tiny/gemma3_text", "q8"),
    ("tiny/qwen3_5_moe_text", "f32"),
    ("tiny/qwen3_5_text", "q8"),
    ("tiny/gemma4_text", "f32"),
    ("tiny/gemma4_experts", "q8"),
    ("tiny/gpt_oss", "bf16"),
    ("tiny/glm4_moe", "f32"),
    ("tiny/glm4_moe_lite", "f32"),
    ("tiny/deepseek_v3", "q8"),
    ("mlx/qwen3_moe-4bit", "auto"),
    ("mlx/phi3-8bit", "auto"),
]
QUICK = [("tiny/llama", "bf16"), ("tiny/llama", "q4"), ("tiny/mixtral", "f32"), ("tiny/qwen3_5_moe_text", "f32")]


@pytest.fixture(scope="module", params=quick_among(MODELS, QUICK), ids=str)
def model(request):
    folder, dtype = request.param
    return describe(REFERENCE / folder, dtype, kv_tokens=2048)


@pytest.fixture(scope="module")
def expected(model):
    with Pipeline(model) as pipeline:
        logits = pipeline.feed(0, TOKENS, chunk=1)
    assert np.isfinite(logits).all()
    assert len(np.unique(logits[:, 0])) == len(TOKENS)
    return logits


@pytest.mark.parametrize("chunk", [2, 3, 5, 7, 32, 33, 64])
def test_chunk_size(model, expected, chunk):
    with Pipeline(model) as pipeline:
        assert_array_equal(pipeline.feed(0, TOKENS, chunk), expected)


@pytest.mark.parametrize(("threads", "cuts"), [(2, ()), (3, (1,)), (7, (3,)), (1, (1, 2, 3))])
def test_threads_and_splits(model, expected, threads, cuts):
    with Pipeline(model, [cut for cut in cuts if cut in allowed_cuts(model)], threads=threads) as pipeline:
        assert_array_equal(pipeline.feed(0, TOKENS, chunk=1), expected)
        assert_array_equal(pipeline.feed(1, TOKENS, chunk=50), expected)


def test_any_mix_of_batches_forks_and_truncations(model, expected):
    """Each sequence follows TOKENS for a while and then strays, so that a page shared wrongly shows in another."""
    rng, faithful, checked = random.Random(1), {}, 0
    cuts_anywhere = not model.bounded_state.exists
    snapshots = {}
    with Pipeline(model, threads=2) as pipeline:
        lengths = pipeline.shards[0].lengths
        for handle in range(300):
            if len(faithful) > 5:
                pipeline.each("free", leaving := rng.choice(list(faithful)))
                del faithful[leaving]
            parent = rng.choice([None, *faithful, *faithful])
            faithful[handle] = 0 if parent is None else max(0, faithful[parent] - rng.randrange(4))
            snapshots[handle] = []
            if parent is not None and not cuts_anywhere:
                snapshots[handle] = snapshots[parent][: len(snapshots[parent]) - rng.randrange(2)]
                faithful[handle] = max(snapshots[handle], default=0)
            if parent is not None:
                pipeline.each("fork", handle, parent, faithful[handle])
            batch = {}
            for member in rng.sample(list(faithful), rng.randint(1, len(faithful))) + [handle] * (parent is None):
                if lengths().get(member, 0) > faithful[member]:
                    faithful[member] = faithful[member] if cuts_anywhere else max(snapshots[member], default=0)
                    pipeline.each("truncate", member, faithful[member])
                elif not cuts_anywhere and faithful[member] > max(snapshots[member], default=0):
                    pipeline.each("snapshot", member, faithful[member])
                    snapshots[member].append(faithful[member])
                    if len(snapshots[member]) > 3:
                        pipeline.each("drop_snapshot", member, snapshots[member].pop(0))
                batch[member] = TOKENS[faithful[member] :][: rng.randint(0, 8)] + [257] * rng.randrange(3)
            logits = pipeline.step(batch)
            for member, tokens in batch.items():
                count = len(tokens) - tokens.count(257)
                assert_array_equal(logits[:count], expected[faithful[member] :][:count])
                faithful[member] += count
                logits, checked = logits[len(tokens) :], checked + count
    assert checked > 1000


def test_a_neighbour_that_is_not_finite_stays_alone(model):
    rows = np.linspace(-1, 1, 3 * 64, dtype=np.float32).reshape(3, 64)
    shard = load(model, start=1)
    tokens = np.arange(30, dtype=np.int32)
    alone = shard.forward([Span(0, 0, 3)], rows, range(3), tokens[:3]).copy()
    shard.free(0)
    shard.forward([Span(1, 0, 30)], np.full((30, 64), np.nan, np.float32), [], tokens)
    shard.free(1)
    mixed = shard.forward([Span(2, 0, 3), Span(3, 0, 1)], np.vstack([rows, rows[:1] + np.inf]), range(4), tokens[:4])
    assert_array_equal(mixed[:3], alone)
    assert np.isnan(mixed[3]).all()
    shard.close()


@exhaustive
def test_real_model():
    model, tokens = describe(SMOL, "q8"), some_tokens(70)
    with Pipeline(model) as whole, Pipeline(model, (7, 19), threads=2) as split:
        assert_array_equal(split.feed(0, tokens, chunk=1), whole.feed(0, tokens, chunk=37))
