"""A decoder that gives a vector for each text, in place of tokens."""

import json

import numpy as np
import pytest

from shardctl.shared.models.pooling import Pooling
from shardctl.shared.protocol.steps import PoolRequest, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from tests.models import REFERENCE, TINY, describe, with_layers
from tests.worker.engines.pipeline import Pipeline

FOLDER = REFERENCE / "embeddings" / "qwen3-embedding"
CASES = [json.loads(line) for line in FOLDER.with_suffix(".jsonl").read_text("utf-8").splitlines()]
TEXTS = [case["ids"] for case in CASES]


@pytest.fixture(scope="module")
def embedder():
    return describe(FOLDER, "f32", context=150)


def embed(pipeline, texts, chunk):
    """Each step takes a chunk of every text that has not ended."""
    vectors = {}
    for start in range(0, max(map(len, texts)), chunk):
        pieces = {handle: ids[start : start + chunk] for handle, ids in enumerate(texts) if len(ids) > start}
        ending = {place: handle for place, handle in enumerate(pieces) if len(texts[handle]) <= start + chunk}
        inputs = StepInputs(
            spans=[Span(handle, start, len(ids)) for handle, ids in pieces.items()],
            tokens=np.concatenate(list(pieces.values()), dtype=np.int32),
            pool_requests=[PoolRequest(place) for place in ending],
        )
        for shard in pipeline.shards:
            inputs = inputs._replace(hidden=shard.step(inputs).hidden)
        vectors |= dict(zip(ending.values(), inputs.hidden.copy(), strict=True))
    return np.array([vectors[handle] for handle in range(len(texts))])


def test_the_vectors_are_those_of_sentence_transformers(embedder, engine):
    with Pipeline(embedder, (1,), engine=engine) as pipeline:
        np.testing.assert_allclose(embed(pipeline, TEXTS, 40), [case["vector"] for case in CASES], atol=1e-3)


def test_on_cpu_no_split_chunk_thread_or_neighbour_changes_a_bit(embedder):
    with Pipeline(embedder) as whole, Pipeline(embedder, (1, 2), threads=2) as split:
        np.testing.assert_array_equal(embed(whole, TEXTS[-1:], 150), embed(split, TEXTS, 7)[-1:])


def test_ranks_give_the_same_vectors_and_only_a_pooling_that_says_so_normalises():
    model = describe(TINY, "f32")
    plain = with_layers(model, model.architecture.layers, pooling=Pooling("last", 64))
    normalising = with_layers(model, model.architecture.layers, pooling=Pooling("last", 64, normalise=True))
    with Pipeline(plain) as first, Pipeline(normalising, ranks=2) as second:
        vectors, units = embed(first, TEXTS, 40), embed(second, TEXTS, 40)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    assert lengths.min() > 2
    np.testing.assert_allclose(units, vectors / lengths, atol=1e-3)


def test_misuse_is_named_and_changes_nothing(embedder):
    inputs = StepInputs([Span(0, 0, 2), Span(1, 0, 0)], np.int32([1, 2]))
    for model, fields, words in [
        (embedder, {"pool_requests": [PoolRequest(1)]}, "span 1, which has no rows"),
        (embedder, {"pool_requests": [PoolRequest(2)]}, "span 2, which has no rows"),
        (embedder, {"sample_tasks": [SampleTask(1, 2)]}, "gives only vectors"),
        (describe(TINY, "f32"), {"pool_requests": [PoolRequest(0)]}, "gives only tokens"),
    ]:
        with Pipeline(model) as pipeline:
            with pytest.raises(ValueError, match=words):
                pipeline.shards[0].step(inputs._replace(**fields))
            assert pipeline.shards[0].lengths() == {}
