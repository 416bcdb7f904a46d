"""On-demand models, `keep_alive`, pulling and deleting, through Ollama's SDK."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest

from shardctl import Client
from shardctl.client.gateway.hub_models import hub_options
from shardctl.client.gateway.ignored_fields import IGNORED_FIELDS_HEADER
from tests.client.gateway.test_dialects import BODIES, HI
from tests.client.gateway.waiting import models_of
from tests.hub import GATED, OPEN, STALLING
from tests.models import REFERENCE, TINY, TINY_EMBEDDER, TINY_RERANKER
from tests.processes import READY_SECONDS, wait_until

SHORT = {"temperature": 0, "num_predict": 12}
KV_TOKENS = 1_200_000  # over half of the worker's memory


@pytest.fixture
def sdk(empty):
    return ollama.Client(empty.url, timeout=READY_SECONDS)


@pytest.fixture
def admin(empty):
    with Client(empty.address) as client:
        yield client


def listed(sdk):
    return [model.model for model in sdk.list().models]


def placed(sdk):
    return [model.model for model in sdk.ps().models]


def seconds_left(sdk):
    (model,) = sdk.ps().models
    return (model.expires_at - datetime.now(UTC)).total_seconds()


def test_two_models_that_do_not_fit_together_answer_in_turn_and_at_once(sdk, admin):
    def ask(name):
        return "".join(part.message.content for part in sdk.chat(name, HI, options=SHORT, stream=True))

    admin.load(TINY, name="llama", on_demand=True, kv_tokens=KV_TOKENS)
    admin.load(REFERENCE / "tiny" / "qwen2", name="qwen", on_demand=True, kv_tokens=KV_TOKENS)
    assert (listed(sdk), placed(sdk)) == (["llama", "qwen"], [])
    answers = {}
    for name in ("llama", "qwen", "llama"):
        answer = ask(name)
        assert (answers.setdefault(name, answer), placed(sdk)) == (answer, [name])
        (worker,) = admin.status()["workers"]
        assert 2 * worker["used_bytes"] > worker["memory_bytes"]
    assert answers["llama"] != answers["qwen"]
    names = ["qwen", "llama"] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(ask, names)) == [answers[name] for name in names]


def test_keep_alive_places_keeps_and_releases(sdk, admin):
    admin.load(TINY, name="m", keep_alive="1h")
    assert (sdk.generate("m", keep_alive=0).done_reason, placed(sdk)) == ("unload", [])
    assert sdk.generate("m").done_reason == "load"
    assert seconds_left(sdk) == pytest.approx(3600, abs=60)
    sdk.chat("m", HI, options=SHORT, keep_alive="2h30m")
    assert seconds_left(sdk) == pytest.approx(9000, abs=60)
    sdk.generate("m", "Hi", options=SHORT, keep_alive=600)
    assert seconds_left(sdk) == pytest.approx(600, abs=60)
    assert sdk.chat("m", keep_alive=-1).done_reason == "load"
    assert seconds_left(sdk) > 100 * 365 * 86_400
    assert (sdk.chat("m", keep_alive="0s").done_reason, placed(sdk)) == ("unload", [])
    assert sdk.generate("m", "Hi", options=SHORT, keep_alive="100ms").response
    wait_until(lambda: not placed(sdk))
    with pytest.raises(ollama.ResponseError, match="keep_alive must be"):
        sdk.generate("m", "Hi", keep_alive="soon")


def test_every_name_is_listed_and_means_its_own_model(sdk, admin, empty):
    admin.load(TINY, name=["first", "gpt-4o"], on_demand=True)
    admin.load(TINY, name="mine:latest", context=100, on_demand=True)
    admin.load(TINY, name="default", context=200, on_demand=True)
    contexts = {"first": 256, "gpt-4o": 256, "mine:latest": 100, "default": 200}
    wait_until(lambda: listed(sdk) == list(contexts))
    assert [model["id"] for model in empty.http.get("/v1/models").json()["data"]] == list(contexts)
    for name, context in (contexts | {"gpt-4o:latest": 256}).items():
        assert sdk.show(name).modelinfo["llama.context_length"] == context
    sdk.delete("mine:latest")
    assert listed(sdk) == ["first", "gpt-4o", "default"]


def test_keep_alive_of_an_embedding_model(sdk, admin):
    admin.load(TINY_EMBEDDER, name="e", on_demand=True)
    assert len(sdk.embed("e", ["a", "b"], keep_alive="2h").embeddings) == 2
    assert seconds_left(sdk) == pytest.approx(7200, abs=60)
    assert (sdk.generate("e", keep_alive=0).done_reason, placed(sdk)) == ("unload", [])
    assert sdk.embed("e", [], keep_alive=900).embeddings == []
    assert seconds_left(sdk) == pytest.approx(900, abs=60)
    assert (bool(sdk.embeddings("e", "a", keep_alive=0).embedding), placed(sdk)) == (True, [])


def test_keep_alive_is_ignored_for_a_model_that_is_always_placed(tiny):
    reply = tiny.post("/api/generate", json={"keep_alive": 0})
    assert reply.headers[IGNORED_FIELDS_HEADER] == "keep_alive"
    assert [model["name"] for model in tiny.get("/api/ps").json()["models"]] == [TINY]


def test_every_route_waits_for_an_idle_model(empty, admin):
    for model in (TINY, TINY_EMBEDDER, TINY_RERANKER):
        admin.load(model, keep_alive=0, wait=False)
    others = {"/v1/embeddings": {"input": "a"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}
    wait_until(lambda: {model["state"] for model in models_of(empty.http).values()} == {"idle"})
    assert empty.http.get("/ready").json() == {"status": "ready", "model": TINY}
    assert empty.http.post("/tokenize", json={"prompt": "Hi"}).json()["count"] == 2
    assert all(step["to_state"] != "loading" for step in admin.status()["models"][0]["transitions"])
    for path, body in (BODIES | others).items():
        assert (path, empty.http.post(path, json=body).status_code) == (path, 200)


def test_a_model_is_pulled_used_and_deleted(sdk, empty):
    name = f"hf.co/{OPEN}"
    empty.hub.commit = secrets.token_hex(20)
    empty.hub.sent.clear()
    first, *downloading, last = sdk.pull(f"{name}:latest", stream=True)
    (entry,) = sdk.list().models
    assert (first.status, last.status, entry.model, placed(sdk)) == ("pulling manifest", "success", name, [])
    assert {(line.digest, line.total) for line in downloading} == {(f"sha256:{entry.digest}", entry.size)}
    completed = [line.completed for line in downloading]
    assert (completed[0], completed[-1], completed) == (0, entry.size, sorted(completed))
    fetched = sum(empty.hub.sent)
    assert fetched > 0.9 * len(empty.hub.files["model.safetensors"])
    assert sdk.generate(name, "Hi", options=SHORT).response
    assert sdk.pull(OPEN).status == "success"
    assert (listed(sdk), placed(sdk), sum(empty.hub.sent)) == ([name, OPEN], [name], fetched)
    assert (sdk.delete(f"{name}:latest").status, listed(sdk)) == ("success", [])
    with pytest.raises(ollama.ResponseError) as refusal:
        sdk.delete(name)
    assert refusal.value.status_code == 404


@pytest.mark.parametrize(
    ("name", "cause"), [("llama3.2:1b", "Llama-3.2-1B-Instruct"), (GATED, "is gated"), (f"hf.co/{OPEN}:Q4_K_M", "GGUF")]
)
def test_a_failed_pull_leaves_nothing_behind(sdk, empty, name, cause):
    with pytest.raises(ollama.ResponseError, match=cause):
        list(sdk.pull(name, stream=True))
    assert models_of(empty.http) == {}
    with pytest.raises(ollama.ResponseError, match=cause):
        sdk.pull(name)
    assert models_of(empty.http) == {}


def test_a_pull_ends_when_its_client_hangs_up(empty):
    with empty.http.stream("POST", "/api/pull", json={"name": STALLING}) as reply:
        lines = map(json.loads, reply.iter_lines())
        assert next(line for line in lines if "digest" in line)["completed"] == 0
        assert list(models_of(empty.http)) == [STALLING]
    wait_until(lambda: not models_of(empty.http))


@pytest.mark.parametrize(
    ("typed", "url", "revision"),
    [
        ("llama3.2:1b", "meta-llama/Llama-3.2-1B-Instruct", "main"),
        ("hf.co/a/b-GGUF:q4_k_m", "a/b-GGUF:Q4_K_M", "main"),
        (" https://huggingface.co/a/b/blob/v2/c.gguf ", "a/b:c.gguf", "v2"),
    ],
)
def test_each_spelling_becomes_a_url_with_a_revision(typed, url, revision):
    options = hub_options(typed)
    assert (options.name, options.revision, options.id) == (f"https://huggingface.co/{url}", revision, url)
