"""Named and on-demand models, replacing one, and open requests, from the command line and from Python."""

import asyncio
import shutil

import pytest

from shardctl import AsyncClient, CapacityError, Client, ModelError, ModelNotFoundError, RequestCancelledError
from tests.cli.outcomes import assert_fails
from tests.models import REFERENCE, TINY, tiny_case
from tests.processes import READY_SECONDS, Processes, wait_until

QWEN = REFERENCE / "tiny" / "qwen2"
TOO_MANY_TOKENS = 100_000_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("operating")) as processes:
        processes.broker("--capacity-wait", READY_SECONDS)
        processes.worker("a")
        yield processes


@pytest.fixture
def admin(cluster):
    with Client(cluster.address, connect_timeout=READY_SECONDS) as client:
        wait_until(lambda: any(worker["state"] == "ready" for worker in client.status()["workers"]), READY_SECONDS)
        yield client
        for model in client.status()["models"]:
            client.unload(model["id"])


@pytest.fixture
def run(cluster):
    return lambda *arguments: cluster.run(*arguments, "--broker", cluster.address)


def shown(result):
    assert result.returncode == 0, result.stderr
    return " ".join((result.stdout + result.stderr).split())


def assert_answers_as(client, family, **keywords):
    case = tiny_case(family)
    reply = client.generate(case["prompt_ids"], temperature=0, max_tokens=16, **keywords)
    assert reply.logprobs == pytest.approx(case["logprobs"], abs=0.05)


def test_a_named_model_is_placed_on_demand_and_replaced_when_its_weights_change(run, admin, checkpoint):
    command = ("load", checkpoint, "--dtype=f32", "--name=chat", "--name=gpt-4o", "--default", "--keep-alive=2h")
    admin.load(TINY, name="first", on_demand=True)
    assert f"on demand, idle from {checkpoint} also called gpt-4o" in shown(run(*command))
    assert_answers_as(admin, "llama")
    states = [(model["id"], model["state"]) for model in admin.status()["models"]]
    assert states == [("chat", "ready"), ("first", "idle")]
    assert admin.status()["models"][0]["expires_in"] == pytest.approx(7200, abs=60)

    shutil.rmtree(checkpoint)
    shutil.copytree(QWEN, checkpoint)
    assert "will fail" not in shown(run(*command))
    assert_answers_as(admin, "qwen2", model="gpt-4o")


def test_a_request_is_listed_without_its_text_and_cancelled(run, admin):
    loaded = run("load", TINY, "--name=big", "--on-demand", f"--kv-tokens={TOO_MANY_TOKENS}")
    assert "Its requests will fail as the cluster is now. big needs" in shown(loaded)
    assert_fails(run("plan", "big"), 1, "big needs")
    submitted = admin.submit("secret", model="big")
    (request,) = wait_until(lambda: [each for each in admin.requests() if each.prompt_tokens])
    for command in ("status", "top"):
        text = shown(run(command))
        assert (f"{request.id} big queued" in text, "secret" in text) == (True, False)
    assert shown(run("cancel", request.id)) == f"Request {request.id} was cancelled."
    with pytest.raises(RequestCancelledError):
        wait_until(lambda: admin.result(submitted).finished)
    assert_fails(run("cancel", request.id), 2, "no open request")


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
def test_both_clients_load_replace_and_unload(cluster, admin, is_async):
    async def call_async(method, *arguments, **keywords):
        async with AsyncClient(cluster.address) as client:
            return await getattr(client, method)(*arguments, **keywords)

    def call(method, *arguments, **keywords):
        if is_async:
            return asyncio.run(call_async(method, *arguments, **keywords))
        return getattr(admin, method)(*arguments, **keywords)

    def served():
        return [(model["id"], model["state"], model["family"]) for model in admin.status()["models"]]

    assert call("load", TINY, name="m", dtype="f32") == "m"
    for name in ("m", "other"):
        with pytest.raises(CapacityError):
            call("load", QWEN, name=name, kv_tokens=TOO_MANY_TOKENS)
        with pytest.raises(ModelError, match="does not exist"):
            call("load", REFERENCE / "absent", name=name)
        assert served() == [("m", "ready", "llama")]
    call("load", QWEN, name="m", dtype="f32")
    assert served() == [("m", "ready", "qwen2")]
    assert_answers_as(admin, "qwen2")
    call("unload", "m")
    assert served() == []
    with pytest.raises(ModelNotFoundError):
        call("unload", "m")
