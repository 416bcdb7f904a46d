"""Texts through real workers: the vectors and scores of sentence-transformers, whatever is lost on the way."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardctl import InvalidRequestError
from tests.cluster.streams import stages, totals
from tests.exhaustive import matrix
from tests.models import E5, MINILM, MS_MARCO, REFERENCE, TINY, embedding_cases

QWEN = str(REFERENCE / "embeddings" / "qwen3-embedding")


@matrix("model", [MINILM, E5, QWEN], quick=[MINILM, QWEN], ids=["minilm", "e5", "qwen3"])
def test_vectors_are_those_of_sentence_transformers_alone_and_in_a_batch(two_workers, model):
    cases = embedding_cases(model)
    texts = [case["text"] for case in cases]
    with two_workers.serving(model) as client:
        together = client.embed(texts * 3)
        assert together == [client.embed(text)[0] for text in texts] * 3
    for vector, case in zip(together, cases, strict=False):
        assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-4)
        assert np.dot(vector, case["vector"]) >= 0.9995


def test_a_reranker_gives_the_scores_of_sentence_transformers_beside_a_chat_model(two_workers):
    cases = embedding_cases(MS_MARCO)
    with two_workers.serving(MS_MARCO), two_workers.serving(TINY) as client:
        scores = [client.rerank(case["query"], [case["text"]]) for case in cases]
        assert len(client.generate([1, 2, 3], max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(InvalidRequestError, match="rerank"):
            client.generate("Hi", model=MS_MARCO)
    assert np.allclose(scores, [case["vector"] for case in cases], atol=1e-3)


def test_a_batch_survives_the_loss_of_a_worker_and_then_of_the_broker(rig):
    client = rig.client
    rig.start("ab", model=QWEN)
    texts = [f"{number} is a number." for number in range(100)]
    undisturbed = client.embed(texts)

    def embed_despite(stuck, fault):
        rig.set_fault(stuck, "hang")
        with ThreadPoolExecutor(1) as pool:
            vectors = pool.submit(client.embed, texts)
            rig.wait_until_stuck(stuck)
            fault()
            rig.set_fault(stuck, "")
            return vectors.result()

    first, last = stages(client)
    assert embed_despite(last, rig.workers[last].kill) == undisturbed
    assert totals(client)["failovers"] == 1
    assert embed_despite(first, rig.restart_broker) == undisturbed
