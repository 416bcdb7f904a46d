"""Encoders as shards, against what sentence-transformers gives."""

import itertools
import shutil
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.steps import PoolRequest, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights
from tests.checkpoints import read_tensors, write_tensors
from tests.exhaustive import matrix
from tests.models import E5, MINILM, MS_MARCO, TINY_DECODER_EMBEDDER, TINY_EMBEDDER, TINY_RERANKER, embedding_cases
from tests.worker.engines.pipeline import load


def served(name, dtype="f32"):
    return CheckpointResolver().describe(ServeOptions(str(name), dtype=dtype))


@contextmanager
def stages(model, cuts=(), threads=1):
    limits = Limits().with_room_for(model.whole_rows)
    with ExitStack() as stack:
        edges = itertools.pairwise([0, *cuts, model.architecture.layer_count])
        yield [stack.enter_context(closing(load(model, *each, threads=threads, limits=limits))) for each in edges]


def step_of(cases):
    return StepInputs(
        spans=[Span(handle, 0, len(case["ids"])) for handle, case in enumerate(cases)],
        tokens=np.array([token for case in cases for token in case["ids"]], np.int32),
        pool_requests=[PoolRequest(span, case.get("query_length", 0)) for span, case in enumerate(cases)],
    )


def vectors(shards, cases):
    inputs = step_of(cases)
    for shard in shards:
        inputs = inputs._replace(hidden=shard.step(inputs).hidden.copy())
        for span in inputs.spans:
            shard.free(span.handle)
    return inputs.hidden


def expected(cases):
    return np.array([case["vector"] for case in cases])


@matrix("name", [MINILM, E5, MS_MARCO], quick=[MINILM, MS_MARCO])
def test_real_models_match_sentence_transformers_alone_and_in_a_batch(name):
    model = served(name, "auto")
    cases = embedding_cases(name)
    assert (model.dtype, model.context) == ("f32", len(cases[-1]["ids"]))
    with stages(model, cuts=[2]) as shards:
        together = vectors(shards, cases)
        alone = np.concatenate([vectors(shards, [case]) for case in cases])
    assert np.array_equal(together, alone)
    np.testing.assert_allclose(together, expected(cases), atol=5e-6, rtol=1e-5)


@pytest.mark.parametrize("name", [TINY_EMBEDDER, TINY_RERANKER], ids=["embedder", "reranker"])
def test_xlm_roberta_matches_with_the_same_bits_for_every_cut(name):
    model = served(name)
    cases = embedding_cases(name)
    assert model.context == len(cases[-1]["ids"])
    with stages(model) as shards:
        whole = vectors(shards, cases)
    np.testing.assert_allclose(whole, expected(cases), atol=5e-6)
    for cuts in ([1], [2], [1, 2]):
        with stages(model, cuts, threads=2) as shards:
            assert np.array_equal(vectors(shards, cases[::-1])[::-1], whole)


@matrix("dtype", ["f16", "bf16", "q8", "q4"], quick=["q8"])
def test_other_dtypes_stay_close(dtype):
    cases = embedding_cases(TINY_EMBEDDER)
    with stages(served(TINY_EMBEDDER, dtype)) as shards:
        cosines = (vectors(shards, cases) * expected(cases)).sum(1)
    assert cosines.min() > (0.95 if dtype == "q4" else 0.9995)


def test_tensors_may_have_the_prefix_of_a_model_with_a_head(tmp_path):
    folder = shutil.copytree(TINY_EMBEDDER, tmp_path / "prefixed")
    write_tensors(folder, {f"roberta.{name}": tensor for name, tensor in read_tensors(folder).items()})
    cases = embedding_cases(TINY_EMBEDDER)
    with stages(served(folder)) as shards:
        np.testing.assert_allclose(vectors(shards, cases), expected(cases), atol=5e-6)


@pytest.mark.parametrize("name", [TINY_EMBEDDER, TINY_RERANKER], ids=["embedder", "reranker"])
def test_the_planner_counts_the_weights_that_a_shard_holds_and_no_cache(name):
    model = served(name)
    for start, end in ((0, 1), (1, 2), (2, 3)):
        spec = ShardSpec(model, start, end)
        groups = shard_weights(spec, Checkpoint(model.source, lambda _: None))
        floats = sum(weight.rows * weight.columns for group in groups.values() for weight in group.values())
        assert (spec.weight_bytes, spec.kv_bytes) == (4 * floats, 0)


def test_a_decoder_that_embeds_has_a_cache_and_no_head():
    model = served(TINY_DECODER_EMBEDDER, "auto")
    last = ShardSpec(model, 2, 3)
    assert model.dtype == "bf16"
    assert list(shard_weights(last, Checkpoint(model.source, lambda _: None))) == ["layer-2", "norm"]
    assert last.weight_bytes == ShardSpec(model, 1, 2).weight_bytes
    assert last.kv_bytes > 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"spans": [Span(0, 1, 3)]}, "not a whole text"),
        ({"spans": [Span(0, 0, 3), Span(1, 0, 0)]}, "not a whole text"),
        ({"spans": [Span(0, 0, 151)], "tokens": np.zeros(151, np.int32)}, "past the context"),
        ({"spans": [Span(0, 0, 4)]}, "inputs of shape"),
        ({"tokens": np.array([0, 264, 2], np.int32)}, "outside the vocabulary"),
        ({"tokens": np.array([0, -1, 2], np.int32)}, "outside the vocabulary"),
        ({"pool_requests": [PoolRequest(1)]}, "not in this step"),
        ({"pool_requests": [PoolRequest(0)] * 65}, "64 vectors"),
        ({"sample_tasks": [SampleTask(0, 1)]}, "only gives vectors"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(changes, cause):
    good = step_of([{"ids": [0, 5, 2]}])
    with stages(served(TINY_EMBEDDER)) as (shard,):
        with pytest.raises(ValueError, match=cause):
            shard.step(good._replace(**changes))
        assert shard.lengths() == {}
        shard.step(good)
        assert shard.lengths() == {0: 3}
        with pytest.raises(ValueError, match="only be freed"):
            shard.fork(1, 0, 3)
