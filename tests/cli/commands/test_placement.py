"""`plan`, `load` and `unload`."""

import json
import os
import shutil
import uuid
from pathlib import Path

import httpx
import pytest

from shardctl import Client, ModelNotFoundError
from tests.checkpoints import edit_json
from tests.cli.outcomes import assert_fails, reply_of
from tests.exhaustive import exhaustive, matrix
from tests.mixed import SEEING
from tests.models import REFERENCE, TINY, TINY_EMBEDDER, tiny_case
from tests.processes import READY_SECONDS, wait_until

OTHER = str(REFERENCE / "tiny" / "qwen3")
MACHINES = """
[[machines]]
name = "near"
memory = "8GB"

[[machines]]
name = "far"
memory = "8 GiB"
count = 2
round_trip_ms = 80
"""


@pytest.fixture
def plan(processes, tmp_path):
    def run(content, *options, encoding="utf-8", model=TINY):
        (tmp_path / "machines").write_text(content, encoding)
        return processes.run("plan", model, "--machines", tmp_path / "machines", *options)

    return run


def test_a_name_that_the_terminal_cannot_show_does_not_stop_the_plan(processes, tmp_path):
    (tmp_path / "machines").write_text(MACHINES.replace("near", "Zoë"), "utf-8")
    result = processes.run("plan", TINY, "--machines", tmp_path / "machines", env={"PYTHONIOENCODING": "ascii"})
    assert "Zo? 0-3" in " ".join(result.stdout.split()), result.stderr


def test_a_plan_for_machines_in_a_file_says_who_is_in_and_why(plan):
    shown = plan(MACHINES.replace("\n", "\r\n"), encoding="utf-16").stdout
    assert all(words in " ".join(shown.split()) for words in ("near 0-3", "far-2 out", "no faster", "Predicted: "))
    report = reply_of(plan(json.dumps([{"name": "a", "memory": "1GB", "count": 2}]), "--json", "--stages=2"))
    assert [shard["worker"] for shard in report["shards"]] == ["a-1", "a-2"]
    assert report["total_tokens_per_second"] > report["tokens_per_second"] > 0


@matrix(
    ("content", "status", "cause"),
    [
        ("[[machines]\n", 2, "line 1"),
        (MACHINES.replace("round_trip_ms", "latency"), 2, "`latency`"),
        (MACHINES.replace("8GB", "lots"), 2, "The memory of 'near'"),
        (MACHINES.replace("8GB", "8"), 2, "like 8GB"),
        (MACHINES.replace('"8GB"', "8"), 2, 'such as "8GB"'),
        (MACHINES.replace("near", "far-1"), 2, "same name, 'far-1'"),
        ('[{"name": "a", "memory": "1MB"}]', 1, "its one worker has 1.00 MB"),
    ],
)
def test_a_file_that_is_wrong_or_too_small(plan, content, status, cause):
    assert_fails(plan(content), status, cause)


def test_a_plan_names_a_tower_and_predicts_no_stream_for_an_embedder(plan):
    assert "and a vision tower of" in " ".join(plan(MACHINES, model=SEEING).stdout.split())
    shown = plan(MACHINES, model=TINY_EMBEDDER).stdout
    assert "near" in shown and "Predicted" not in shown


def test_a_misplaced_or_mistyped_alias(processes):
    assert_fails(processes.run("run", "qwen3-8b"), 2, "--model qwen3-8b")
    assert_fails(processes.run("pull", "smolm2-135m", env={"HF_HUB_OFFLINE": "1"}), 1, "Did you mean smollm2-135m?")


def test_a_plan_for_a_live_cluster_has_measured_speeds_and_changes_nothing(ask, client):
    before = client.status()["models"][0]["shards"]
    report = reply_of(ask("plan", OTHER, "--json", "--replicas=1"))
    assert sorted(worker["is_used"] for worker in report["workers"]) == [False, True]
    assert [model["shards"] for model in client.status()["models"]] == [before]
    speeds = [worker["speeds"] for worker in client.status()["workers"]]
    assert speeds[0] != speeds[1]
    assert "served with --kv-tokens 4096 --stages 2;" in reply_of(ask("plan", TINY, "--json"))["note"]


def test_a_load_that_fails_with_no_one_waiting_shows_only_in_the_status(ask, client, tiny_cluster, tmp_path):
    def states():
        return {model["id"]: model["state"] for model in client.status()["models"]}

    name = str(tmp_path / "absent")
    try:
        assert ask("load", name, "--no-wait").returncode == 0
        wait_until(lambda: states() == {TINY: "ready", name: "failed"})
        assert "does not exist" in " ".join(ask("status").stdout.split())
        assert [model["id"] for model in reply_of(ask("models", "--json"))["served"]] == [TINY]
        with httpx.Client(base_url=tiny_cluster.url, trust_env=False) as http:
            assert [model["id"] for model in http.get("/v1/models").json()["data"]] == [TINY]
            for path in ("/api/tags", "/api/ps"):
                assert [model["name"] for model in http.get(path).json()["models"]] == [TINY]
    finally:
        ask("unload", name)


@exhaustive
def test_models_are_loaded_remembered_and_unloaded(processes):
    def run(*arguments):
        return processes.run(*arguments, "--broker", processes.address)

    def served():
        return {model["id"]: model["state"] for model in client.status()["models"]}

    broker = processes.broker("--model", TINY, "--dtype=f32")
    processes.worker("a")
    with Client(processes.address) as client:
        client.wait_ready(READY_SECONDS)
        assert run("load", OTHER, "--dtype=f32").returncode == 0
        assert_fails(run("load", OTHER, "--kv-tokens=100000000"), 1, "still served as it was")
        assert_fails(run("load", REFERENCE / "tiny" / "granite", "--kv-tokens=100000000"), 1, "shardctl unload")
        assert served() == {TINY: "ready", OTHER: "ready"}
        assert run("generate", "Hi", "--raw", "--max-tokens=1", "--model", os.path.relpath(OTHER)).returncode == 0

        wait_until(lambda: "granite" not in (processes.home / "state" / f"broker-{processes.port}.json").read_text())
        broker.kill()
        broker.wait()
        processes.broker()
        for name, case in ((TINY, tiny_case()), (OTHER, tiny_case("qwen3"))):
            reply = client.generate(case["prompt_ids"], model=name, temperature=0, max_tokens=16, logprobs=True)
            assert reply.logprobs == pytest.approx(case["logprobs"], abs=0.05)

        used = client.status()["workers"][0]["used_bytes"]
        assert run("unload", OTHER).returncode == 0
        wait_until(lambda: client.status()["workers"][0]["used_bytes"] < used)
        with pytest.raises(ModelNotFoundError):
            client.generate("Hi", model=OTHER)
        assert_fails(run("unload", OTHER), 1, "does not serve")
        assert served() == {TINY: "ready"}


@exhaustive
def test_a_folder_answers_to_the_name_that_was_typed_last_for_it_also_after_a_restart(processes, tmp_path):
    def load_through_link(folder):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(folder)
        loaded = processes.run("load", "./current", "--dtype=f32", "--broker", processes.address, cwd=tmp_path)
        assert loaded.returncode == 0, loaded.stderr

    def assert_answers_as(case):
        client.wait_ready(READY_SECONDS, model="./current")
        reply = client.generate(case["prompt_ids"], model="./current", temperature=0, max_tokens=16, logprobs=True)
        assert reply.logprobs == pytest.approx(case["logprobs"], abs=0.05)

    broker = processes.broker()
    processes.worker("a")
    with Client(processes.address, connect_timeout=60) as client:
        client.status()
        load_through_link(TINY)
        assert_answers_as(tiny_case())
        load_through_link(OTHER)
        assert_answers_as(tiny_case("qwen3"))
        state = processes.home / "state" / f"broker-{processes.port}.json"
        wait_until(lambda: json.loads(state.read_text())["other_names"] == {"./current": OTHER})
        broker.kill()
        broker.wait()
        processes.broker()
        assert_answers_as(tiny_case("qwen3"))


@exhaustive
def test_loading_a_folder_again_serves_its_new_weights_and_removes_the_old_conversion(processes, tmp_path):
    def load():
        return processes.run("load", folder, "--dtype=f32", "--broker", processes.address)

    def assert_answers_as(case):
        reply = client.generate(case["prompt_ids"], temperature=0, max_tokens=16, logprobs=True)
        assert reply.logprobs == pytest.approx(case["logprobs"], abs=0.05)

    def cached_versions():
        return list((processes.home / "cache" / "weights").glob(f"{folder.name}-*"))

    folder = shutil.copytree(TINY, tmp_path / uuid.uuid4().hex)
    processes.broker("--model", folder, "--dtype=f32")
    processes.worker("a", "--engine=cpu")
    with Client(processes.address, connect_timeout=60) as client:
        client.wait_ready(READY_SECONDS)
        [old] = cached_versions()
        (folder / "config.json").write_text("{")
        assert_fails(load(), 1, "config.json")
        assert_answers_as(tiny_case())
        shutil.rmtree(folder)
        shutil.copytree(OTHER, folder)
        assert load().returncode == 0
        assert_answers_as(tiny_case("qwen3"))
        [new] = cached_versions()
        assert new != old


def test_a_plan_from_a_config_alone_says_when_the_context_falls_back_and_what_is_widened(processes, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    config = shutil.copy(REFERENCE / "tiny" / "qwen3" / "config.json", folder)
    edit_json(Path(config), max_position_embeddings=40_960, quantization_config={"quant_method": "fp8"})
    (tmp_path / "machines").write_text('[{"name": "a", "memory": "30MB"}]')
    shown = " ".join(processes.run("plan", folder, "--machines", tmp_path / "machines").stdout.split())
    assert "context 8,192" in shown and "fallen back from 32,768 to 8,192" in shown and "F8_E4M3" in shown
