"""Who is an operator, and what one can do over HTTP."""

import pytest

from tests.client.gateway.conftest import ADMITTED
from tests.client.gateway.waiting import connect, models_of
from tests.hub import OPEN, STALLING
from tests.models import TINY
from tests.processes import READY_SECONDS, free_port, wait_until

COMMANDS = [
    ("POST", "/operator/load", {"model": OPEN}),
    ("POST", "/operator/unload", {"model": OPEN}),
    ("GET", "/operator/requests", None),
    ("POST", "/operator/cancel", {"id": 0}),
    ("POST", "/api/pull", {"model": OPEN}),
    ("DELETE", "/api/delete", {"model": OPEN}),
]


def statuses_of_commands(http, headers):
    return {http.request(method, path, json=body, headers=headers).status_code for method, path, body in COMMANDS}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def settled(http, id):
    wait_until(lambda: models_of(http)[id]["state"] in ("ready", "failed"), READY_SECONDS)
    return models_of(http)[id]


def test_a_model_is_loaded_from_the_hub_though_a_folder_has_its_name(empty):
    http = empty.http
    assert http.get("/operator").json() == {"is_operator": True, "default_model": None, "needs_key": False}
    assert http.post("/operator/load", json={"model": OPEN, "dtype": "q8"}).json() == {"id": OPEN}
    model = settled(http, OPEN)
    assert (model["family"], model["version"], model["dtype"]) == ("llama", empty.hub.commit, "q8")
    assert http.get("/operator").json()["default_model"] == OPEN
    assert http.post("/operator/unload", json={"model": "default"}).status_code == 404
    assert http.post("/operator/unload", json={"model": OPEN}).json() == {"id": OPEN}
    assert models_of(http) == {}


def test_a_folder_that_is_spelt_like_the_hubs_url_is_refused(empty):
    decoy = empty.folder / "https:" / "huggingface.co" / "test" / "decoy"
    decoy.parent.mkdir(parents=True)
    decoy.symlink_to(TINY)
    assert empty.http.post("/operator/load", json={"model": "test/decoy", "name": "mine"}).json() == {"id": "mine"}
    assert "is a folder" in settled(empty.http, "mine")["problem"]["message"]


@pytest.mark.parametrize(
    "name",
    [TINY, f"./{OPEN}", "../open", "test/..", "~/model", "test", f"{OPEN}/config.json", f"file://{TINY}", "C:\\m", "."],
)
def test_a_path_is_refused(empty, name):
    for path in ("/operator/load", "/api/pull"):
        reply = empty.http.post(path, json={"model": name})
        assert (reply.status_code, "not a model on the Hugging Face Hub" in reply.text) == (400, True)
    assert models_of(empty.http) == {}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": ADMITTED},
        {"origin": ADMITTED, "host": "chat.example.org"},
        {"sec-fetch-site": "cross-site"},
        {"x-forwarded-for": "192.0.2.1"},
    ],
)
def test_whoever_is_admitted_from_elsewhere_is_no_operator(empty, headers):
    assert empty.http.get("/operator", headers=headers).json()["is_operator"] is False
    assert statuses_of_commands(empty.http, headers) == {403}
    assert empty.http.get("/operator", headers={"origin": empty.url}).json()["is_operator"] is True


def test_a_request_is_listed_without_its_text_and_cancelled(empty):
    http = empty.http
    http.post("/operator/load", json={"model": STALLING, "on_demand": True})
    with http.stream("POST", "/api/generate", json={"model": STALLING, "prompt": "secret", "raw": True}) as waiting:
        listed = http.get("/operator/requests")
        (request,) = listed.json()["requests"]
        assert (request["model"], request["state"], request["prompt_tokens"]) == (STALLING, "queued", 6)
        assert "secret" not in listed.text
        assert http.post("/operator/cancel", json={"id": request["id"]}).json() == {"id": request["id"]}
        assert "An operator cancelled" in waiting.read().decode()
    assert http.get("/operator/requests").json() == {"requests": []}
    assert http.post("/operator/cancel", json={"id": request["id"]}).status_code == 400


def test_with_keys_only_the_cluster_key_operates(processes):
    def start_gateway(*options):
        port = free_port()
        processes.start("gateway", "--broker", processes.address, "--http-port", port, *options)
        return f"http://127.0.0.1:{port}"

    keys = processes.keys()
    processes.broker("--http", "--require-key")
    urls = (processes.url, start_gateway("--key", keys["cluster"]), start_gateway())
    operator = bearer(keys["cluster"])
    with connect(urls[0]) as asking, connect(urls[1]) as holding, connect(urls[2]) as lacking:
        assert asking.get("/operator", headers=operator).json()["needs_key"] is True
        assert holding.get("/operator").json() == {"is_operator": False, "default_model": None, "needs_key": False}
        assert statuses_of_commands(holding, {}) == statuses_of_commands(holding, bearer("unused")) == {403}
        for http in (asking, holding):
            assert http.get("/operator", headers=operator).json()["is_operator"] is True
            assert http.post("/operator/unload", json={"model": OPEN}, headers=operator).status_code == 404
            assert statuses_of_commands(http, bearer(keys["client"])) == {403}
            assert statuses_of_commands(http, operator | {"origin": ADMITTED}) == {403}
            relabelled = bearer(keys["client"].replace("client", "cluster", 1))
            assert http.post("/operator/load", json={"model": OPEN}, headers=relabelled).status_code == 401
        refused = lacking.get("/status", headers=operator)
        assert (refused.status_code, "this gateway was started without one" in refused.text) == (401, True)
