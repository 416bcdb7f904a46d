"""docker-compose.yml's own commands, environment and health checks, as processes on this machine."""

import json
import os
import re
import signal
import stat
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.engines import need
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import READY_SECONDS, Processes, wait_until
from tests.simulated_gpu.machine import GpuMachine

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
GPU_OVERRIDES = yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]
WORKERS = ("worker-1", "worker-2")
HOST_ENVIRONMENT = {"SHARDCTL_MODEL": TINY}


class Container:
    """A service with a folder for its file system, in which each volume is a link."""

    def __init__(self, name, processes, override=None, devices=None):
        """`devices` is the environment in which it finds those that it is given."""
        self._service, self._processes = SERVICES[name] | (override or {}), processes
        self.root = processes.folder / name
        for mount in self._service["volumes"]:
            volume, target, *_ = mount.split(":")
            folder = processes.home / "cache" if volume == "weights" else processes.folder / "volumes" / volume
            folder.mkdir(parents=True, exist_ok=True)
            link = self.root / target.lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)
        declared = dict(re.findall(r"^ENV (\w+)=(\S+)$", DOCKERFILE, re.M)) | self._service["environment"]
        self.env = {variable: self._localise(value) for variable, value in declared.items() if value is not None}
        self.env |= devices or {}
        self.start()

    def start(self):
        self.process = self._processes.start(*map(self._localise, self._service["command"]), env=self.env)

    def exec(self, program, *arguments, **env):
        assert program == "shardctl"
        return self._processes.run(*arguments, env=self.env | env)

    def is_healthy(self):
        assert self.process.poll() is None
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(*command).returncode == 0

    def _localise(self, text):
        text = text.replace("broker:7700", "127.0.0.1:7700").replace("0.0.0.0", "127.0.0.1")
        text = text.replace("7700", str(self._processes.port))
        text = re.sub(r"(^|=)/", lambda match: f"{match[1]}{self.root}/", text)
        return re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: HOST_ENVIRONMENT.get(match[1], match[2]), text)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("compose")) as processes:
        broker = Container("broker", processes)
        wait_until(broker.is_healthy, READY_SECONDS)
        workers = {name: Container(name, processes) for name in WORKERS}
        for worker in workers.values():
            wait_until(worker.is_healthy, READY_SECONDS)
        yield {"broker": broker, **workers}


def answer(container, **env):
    return container.exec("shardctl", "generate", "Hi", "--json", "--max-tokens=8", "--temperature=0", **env)


def workers_with_shards(broker):
    models = json.loads(broker.exec("shardctl", "status", "--json").stdout)["models"]
    return sorted(shard["worker"] for model in models for shard in model["shards"])


def test_answers_over_both_workers_with_no_manual_step(stack):
    result = answer(stack["broker"])
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["tokens"]) == 8
    assert workers_with_shards(stack["broker"]) == list(WORKERS)
    status = json.loads(stack["broker"].exec("shardctl", "status", "--json").stdout)
    assert all(worker["threads"] <= max(os.cpu_count() // 2, 1) for worker in status["workers"])


@exhaustive
def test_refuses_a_client_without_a_key_and_admits_one_with_the_client_key(stack, tmp_path):
    # A home without the broker's keys, which a command would use.
    refused = answer(stack["broker"], SHARDCTL_KEY_FILE="", SHARDCTL_HOME=str(tmp_path))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "key" in refused.stderr
    keys = json.loads(stack["broker"].exec("shardctl", "keys", "--json").stdout)
    assert answer(stack["broker"], SHARDCTL_KEY_FILE="", SHARDCTL_KEY=keys["client"]).returncode == 0


def test_workers_get_the_cluster_key_and_no_other_secret(stack):
    keys = json.loads(stack["broker"].exec("shardctl", "keys", "--json").stdout)
    assert list(stack["broker"].root.glob("*/*/keys.json"))
    for name in WORKERS:
        key_file = Path(stack[name].env["SHARDCTL_KEY_FILE"])
        assert key_file.read_text().strip() == keys["cluster"]
        assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
        assert not list(stack[name].root.glob("*/*/keys.json"))
    logs = "".join(container.process.log.read_text() for container in stack.values())
    assert not any(key in logs for key in keys.values())


@exhaustive
def test_a_stopped_worker_leaves_cleanly_and_fails_its_health_check_until_it_is_started_again(stack):
    before = json.loads(answer(stack["broker"]).stdout)["tokens"]
    stopped = stack["worker-2"]
    stopped.process.send_signal(signal.SIGTERM)
    assert stopped.process.wait(READY_SECONDS) == 0
    wait_until(lambda: stopped.exec(*SERVICES["worker-2"]["healthcheck"]["test"][1:]).returncode == 1)
    assert stack["worker-1"].is_healthy()
    assert json.loads(answer(stack["broker"]).stdout)["tokens"] == before

    stopped.start()
    wait_until(stopped.is_healthy, READY_SECONDS)
    wait_until(lambda: workers_with_shards(stack["broker"]) == list(WORKERS), READY_SECONDS)


def test_publishes_on_loopback_only_and_does_not_run_as_root():
    assert set(SERVICES) == {"broker", *WORKERS}
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert ports == [f"127.0.0.1:{port}:{port}" for port in (7700, 7701, 7702)]
    assert re.findall(r"^USER (\S+)$", DOCKERFILE, re.M)[-1] not in ("0", "root")
    assert 'ENTRYPOINT ["shardctl"]' in DOCKERFILE


@exhaustive
def test_with_the_gpu_override_the_card_holds_the_model(processes, tmp_path):
    need("tinygrad")
    machine = GpuMachine(tmp_path / "machine")
    broker = Container("broker", processes, GPU_OVERRIDES["broker"])
    wait_until(broker.is_healthy, READY_SECONDS)
    for name in WORKERS:
        Container(name, processes, GPU_OVERRIDES[name], machine.env)
    assert wait_until(lambda: workers_with_shards(broker), READY_SECONDS) == ["worker-1"]


def test_the_gpu_override_keeps_the_brokers_options_and_installs_an_extra_that_exists():
    assert set(SERVICES["broker"]["command"]) - set(GPU_OVERRIDES["broker"]["command"]) == {"--stages=2"}
    extra = GPU_OVERRIDES["worker-1"]["build"]["args"]["EXTRAS"]
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "ARG EXTRAS=\n" in DOCKERFILE
    target = re.search(r"constraints.txt (\S+) &&", DOCKERFILE)[1]
    for extras, installed in (("", "/source"), (extra, "/source[cuda]")):
        assert (
            subprocess.check_output(["/bin/sh", "-c", f"echo {target}"], env={"EXTRAS": extras})
            == f"{installed}\n".encode()
        )
