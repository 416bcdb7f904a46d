"""The routes that embed and rerank."""

import math
import shutil
import socket
from urllib.parse import urlsplit

import msgspec
import ollama
import openai
import pytest

from shardctl.client.admin import AdminClient
from shardctl.client.gateway.completion import MAX_TEXTS
from tests.checkpoints import edit_json
from tests.client.gateway.waiting import connect
from tests.mixed import QUERY, SCORES, SEEING, TEXTS, TOKEN_IDS, VECTORS, shortened
from tests.models import TINY, TINY_EMBEDDER, TINY_RERANKER
from tests.mutation import mutated
from tests.processes import wait_until

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/embeddings": {"model": "default", "input": ["a", [5]], "dimensions": 4, "encoding_format": "base64"},
    "/api/embed": {"model": "default", "input": ["a"], "dimensions": 4, "truncate": False},
    "/api/embeddings": {"model": "default", "prompt": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a", {"text": "b"}], "top_n": 1, "rank_fields": ["text"]},
}


@pytest.fixture(scope="module")
def base_url(mixed_cluster):
    return mixed_cluster.url


def vectors_of(reply):
    return [entry.embedding for entry in reply.data]


def test_openai(oai):
    reply = oai.embeddings.create(model="default", input=TEXTS[:4])  # it asks for base64
    assert (vectors_of(reply), [entry.index for entry in reply.data]) == (VECTORS[:4], [0, 1, 2, 3])
    assert (reply.model, reply.usage.total_tokens) == (TINY_EMBEDDER, sum(map(len, TOKEN_IDS[:4])))
    assert vectors_of(oai.embeddings.create(model="default", input=TOKEN_IDS, encoding_format="float")) == VECTORS
    assert vectors_of(oai.embeddings.create(model="default", input=TOKEN_IDS[0], dimensions=8)) == [shortened(0, 8)]


def test_openai_refuses_a_long_text_unless_it_may_be_cut(oai):
    with pytest.raises(openai.BadRequestError, match="Text 5 of 5") as refusal:
        oai.embeddings.create(model="default", input=TEXTS)
    assert refusal.value.code == "context_length_exceeded"
    assert vectors_of(oai.embeddings.create(model="default", input=TEXTS, extra_body={"truncate": True})) == VECTORS


def test_ollama(oll):
    reply = oll.embed("default", TEXTS)
    assert (reply.embeddings, reply.prompt_eval_count) == (VECTORS, sum(map(len, TOKEN_IDS)))
    assert reply.total_duration > reply.load_duration == 0
    assert oll.embed("default", TEXTS[0], dimensions=8).embeddings == [shortened(0, 8)]
    assert oll.embeddings("default", TEXTS[4]).embedding == VECTORS[4]
    assert oll.embed("default").embeddings == oll.embeddings("default", "").embedding == []
    with pytest.raises(ollama.ResponseError, match=r"Text 5 of 5.*status code: 400"):
        oll.embed("default", TEXTS, truncate=False)


def test_a_score_that_is_a_logit_becomes_one_from_0_to_1(http, mixed_cluster, tmp_path):
    folder = str(shutil.copytree(TINY_RERANKER, tmp_path / "logits"))
    edit_json(tmp_path / "logits" / "config.json", sentence_transformers={"activation_fn": "torch.nn.Identity"})
    with AdminClient(mixed_cluster.address) as client:
        client.load(folder, wait=False)
        (logit,) = client.rerank(QUERY, TEXTS[:1], model=folder)
        reply = http.post("/v1/rerank", json={"model": folder, "query": QUERY, "documents": TEXTS[:1]}).json()
        client.unload(folder)
    assert logit == pytest.approx(math.log(SCORES[0] / (1 - SCORES[0])), abs=1e-2)
    assert reply["results"][0]["relevance_score"] == pytest.approx(SCORES[0], abs=1e-3)


def test_rerank(http):
    best = sorted(range(len(TEXTS)), key=lambda index: -SCORES[index])
    results = [{"index": index, "relevance_score": pytest.approx(SCORES[index], abs=1e-3)} for index in best]
    assert http.post("/v2/rerank", json={"query": QUERY, "documents": TEXTS}).json()["results"] == results
    for field, more in (("text", {}), ("body", {"rank_fields": ["body"]})):
        documents = [{field: text, "page": 1} for text in TEXTS]
        body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True} | more
        expected = [result | {"document": documents[result["index"]]} for result in results[:2]]
        assert http.post("/v1/rerank", json=body).json()["results"] == expected


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": []}, "The input is empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "Text 2 of the input is empty"),
        ("/v1/embeddings", {"input": ["a"] * (MAX_TEXTS + 1)}, "the limit is 8,192"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "between 1 and 48"),
        ("/v1/embeddings", {"input": "a", "model": TINY}, "this needs an embedding model"),
        ("/api/embed", {"input": "a", "model": TINY_RERANKER}, "is a reranker"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": TINY_EMBEDDER}, "this needs a reranker"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"body": "b"}]}, "Document 2 has no string in the field"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("/v1/chat/completions", {"messages": HI, "model": TINY_EMBEDDER}, "is an embedding model"),
        ("/api/generate", {"prompt": "Hi", "model": TINY_RERANKER}, "is a reranker"),
    ],
)
def test_a_refusal_names_its_cause(http, path, body, cause):
    reply = http.post(path, json=body)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("path", BODIES)
def test_a_mutated_body_is_answered_or_refused(http, path):
    statuses = {http.post(path, content=mutated(BODIES[path], seed)).status_code for seed in range(40)}
    assert {200, 400} <= statuses <= {200, 400, 404}


def test_the_listings_say_what_each_model_is_for(oai, oll):
    assert [model.task for model in oai.models.list()] == ["embed", "rerank", "generate", "generate"]
    assert [oll.show(name).capabilities for name in (TINY_EMBEDDER, TINY_RERANKER)] == [["embedding"], ["rerank"]]
    assert 48 in oll.show(TINY_EMBEDDER).modelinfo.values()


def test_the_default_model_gets_only_requests_of_its_kind(http, processes, mixed_cluster):
    def chosen(gateway):
        bodies = BODIES | {"/v1/chat/completions": {"messages": HI, "max_tokens": 1}}
        paths = ("/v1/chat/completions", "/v1/embeddings", "/v1/rerank")
        return [gateway.post(path, json=bodies[path]).json()["model"] for path in paths]

    assert chosen(http) == [SEEING, TINY_EMBEDDER, TINY_RERANKER]
    port = urlsplit(processes.url).port
    processes.start("gateway", "--broker", mixed_cluster.address, "--http-port", port, "--default-model", TINY)
    with connect(processes.url) as gateway:
        assert chosen(gateway) == [TINY, TINY_EMBEDDER, TINY_RERANKER]


def test_another_user_is_served_during_a_batch_which_ends_when_its_sender_hangs_up(http, base_url, mixed_client):
    def taken():
        return mixed_client.status()["totals"]["requests"] - before

    before = mixed_client.status()["totals"]["requests"]
    content = msgspec.json.encode({"input": [TOKEN_IDS[4]] * MAX_TEXTS, "user": "ann"})
    url = urlsplit(base_url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        wait_until(taken)
        reply = http.post("/v1/embeddings", json={"input": TEXTS[0], "user": "bob"})
        assert reply.json()["data"][0]["embedding"] == VECTORS[0]
    wait_until(lambda: mixed_client.status()["requests"] == {"running": 0, "queued": 0})
    assert taken() < MAX_TEXTS
