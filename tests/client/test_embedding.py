"""`embed` and `rerank`, on a real cluster."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardctl import AsyncClient, ContextLengthError, InvalidRequestError, RequestTimeoutError, ShardctlError
from tests.mixed import QUERY, SCORES, SEEING, TEXTS, TOKEN_IDS, VECTORS, shortened
from tests.models import TINY, TINY_EMBEDDER, TINY_RERANKER
from tests.processes import wait_until


def is_idle(client):
    return client.status()["requests"] == {"running": 0, "queued": 0}


def test_texts_come_in_any_form(mixed_client):
    assert mixed_client.embed(TEXTS) == VECTORS
    assert mixed_client.embed(text for text in (TOKEN_IDS[0], TEXTS[1], np.array(TOKEN_IDS[2]))) == VECTORS[:3]
    for single in (TEXTS[0], TOKEN_IDS[0], np.array(TOKEN_IDS[0]), np.array(TEXTS[:1])):
        assert mixed_client.embed(single) == VECTORS[:1]
    assert mixed_client.embed([]) == mixed_client.rerank(QUERY, []) == []


def test_a_shortened_vector_has_a_length_of_one(mixed_client):
    assert mixed_client.embed(TEXTS[:2], dimensions=8) == [shortened(0, 8), shortened(1, 8)]


def test_each_call_finds_a_model_of_its_kind(mixed_client):
    assert mixed_client.rerank(QUERY, TEXTS) == pytest.approx(SCORES, abs=1e-3)
    chosen, named = (mixed_client.generate("Hi", model=name, max_tokens=2, seed=1) for name in (None, SEEING))
    assert chosen.logprobs == named.logprobs


def test_the_async_client_gives_the_same(mixed_cluster):
    async def run():
        async with AsyncClient(mixed_cluster.address) as client:
            return await asyncio.gather(client.embed(TEXTS), client.rerank(QUERY, TEXTS))

    assert asyncio.run(run()) == [VECTORS, pytest.approx(SCORES, abs=1e-3)]


def test_the_texts_of_several_windows_keep_their_order(mixed_client):
    texts = [str(number % 7) for number in range(500)]
    alone = {text: pytest.approx(mixed_client.embed(text)[0], abs=1e-5) for text in set(texts)}
    assert mixed_client.embed(texts) == [alone[text] for text in texts]


@pytest.mark.parametrize(
    ("texts", "keywords", "cause"),
    [
        (["a", None], {}, "Text 2 must be a string or a list of token ids, not None"),
        ([[True]], {}, "Text 1 must be"),
        (b"a", {}, "must be a string or a list, not bytes"),
        (["a", "\ud800"], {}, "Text 2 of 2: .*not valid Unicode"),
        (["a", [10**6], "b"], {}, "Text 2 of 3: .*token id 1000000"),
        ("a", {"dimensions": 49}, "dimensions must be between 1 and 48"),
        ("a", {"dimensions": 0}, "dimensions must be between 1 and 48"),
        ("a", {"model": TINY}, "is a model that generates text, and this needs an embedding model"),
        ("a", {"model": TINY_RERANKER}, "is a reranker, and this needs an embedding model"),
    ],
)
def test_a_refusal_names_its_cause(mixed_client, texts, keywords, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        mixed_client.embed(texts, **keywords)


def test_reranking_refusals(mixed_client):
    with pytest.raises(ContextLengthError, match="Document 5 of 5: "):
        mixed_client.rerank(QUERY, TEXTS, truncate=False)
    with pytest.raises(InvalidRequestError, match="is an embedding model, and this needs a reranker"):
        mixed_client.rerank(QUERY, TEXTS, model=TINY_EMBEDDER)
    with pytest.raises(InvalidRequestError, match="query must be a string"):
        mixed_client.rerank(None, TEXTS)


def test_a_batch_that_fails_leaves_nothing_running(mixed_client):
    with pytest.raises(ContextLengthError, match="Text 5 of 50,000: "):
        mixed_client.embed(TEXTS + ["a"] * 49_995, truncate=False)
    with pytest.raises(RequestTimeoutError, match=r"timeout of 0\.01 s"):
        mixed_client.embed(TEXTS * 10_000, timeout=0.01)
    wait_until(lambda: is_idle(mixed_client))


def test_closing_the_client_ends_a_batch(mixed_client):
    before = mixed_client.status()["totals"]["requests"]
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(mixed_client.embed, TEXTS * 10_000)
        wait_until(lambda: mixed_client.status()["totals"]["requests"] > before)
        mixed_client.close()
        with pytest.raises(ShardctlError, match="This client is closed"):
            batch.result()
