"""`pull`, `cache`, `models` and `doctor`."""

import json
import sys

from shardctl.shared.models.aliases import ALIASES, model_name
from tests.cli.outcomes import assert_fails, reply_of
from tests.engines import ENGINES, need
from tests.exhaustive import exhaustive
from tests.hub import GATED, OPEN
from tests.models import TINY


def test_pull_list_and_remove(processes, hub, tmp_path):
    env = hub.env | {"SHARDCTL_HOME": str(tmp_path / "empty")}
    assert reply_of(processes.run("cache", "--json", env=env)) == []
    assert_fails(processes.run("pull", GATED, env=env), 1, "is gated")
    assert processes.run("pull", OPEN, env=env).returncode == 0

    (entry,) = reply_of(processes.run("cache", "list", "--json", env=env))
    assert (entry["model"], entry["version"], entry["converted_bytes"]) == (OPEN, hub.commit, 0)
    assert 0.98 < entry["fetched_bytes"] / len(hub.files["model.safetensors"]) < 1
    assert OPEN in processes.run("cache", env=env).stdout

    assert_fails(processes.run("cache", "remove", env=env), 2, "--all")
    assert_fails(processes.run("cache", "remove", "test/other", env=env), 1, "holds nothing of test/other")
    assert "Freed" in processes.run("cache", "remove", OPEN, env=env).stderr
    assert list((tmp_path / "empty" / "cache" / "weights").iterdir()) == []


def test_models_shows_what_is_served_and_the_aliases(ask):
    listed = reply_of(ask("models", "--json"))
    assert ([model["id"] for model in listed["served"]], listed["aliases"]) == ([TINY], ALIASES)
    assert "llama-3.2-1b" in ask("models").stdout


def test_an_alias_gives_way_to_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert model_name("Llama-3-8B-4bit") == "mlx-community/Meta-Llama-3-8B-Instruct-4bit"
    (tmp_path / "qwen3-4b").mkdir()
    assert model_name("qwen3-4b") == "qwen3-4b"


@exhaustive
def test_doctor_finds_every_engine(processes):
    report = reply_of(processes.run("doctor", "--json"))
    usable = {device["engine"] for device in report["devices"] if not device["problem"] and device["memory_bytes"]}
    assert usable == set(map(need, ENGINES))


@exhaustive
def test_doctor_and_a_worker_say_how_to_get_a_missing_engine(processes):
    without = "import sys; sys.modules['mlx'] = None; from shardctl.cli import main; main()"
    doctor = processes.start("doctor", "--json", program=[sys.executable, "-c", without])
    worker = processes.worker("a", "--engine", "mlx", program=[sys.executable, "-c", without])
    assert (doctor.wait(120), worker.wait(120)) == (0, 1)
    problem = json.loads(doctor.log.read_text())["devices"][0]["problem"]
    assert "pip install '.[mlx]'" in problem
    assert worker.log.read_text() == f"Error: {problem}\n"
