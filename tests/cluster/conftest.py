import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardctl import Client
from tests.cluster.hosts import three_hosts
from tests.cluster.streams import answer, wait_for_stages
from tests.models import TINY
from tests.processes import READY_SECONDS, Processes, wait_until

FAULTY = [sys.executable, str(Path(__file__).with_name("faulty_worker.py"))]


class Rig:
    """The tiny model on workers whose engines can be told to misbehave."""

    def __init__(self, processes, client):
        self.processes, self.client, self.workers = processes, client, {}

    def start(self, names, *options, model=TINY):
        self.broker = self.processes.broker(
            "--model", model, "--min-workers", len(names), "--stages", len(names), *options
        )
        for name in names:
            self.add(name)
        wait_for_stages(self.client, len(names))

    def add(self, name, *options, prefix=()):
        env = {"FAULT_FILE": str(self.processes.folder / f"{name}.fault")}
        self.workers[name] = self.processes.worker(name, *options, program=[*prefix, *FAULTY], env=env)

    def restart_broker(self):
        self.broker.kill()
        self.broker.wait()
        self.broker = self.processes.broker()

    def answer_despite(self, fault, client=None):
        """The workers linger after the tenth token until the fault has happened, so that it cannot come too late."""
        linger = self.processes.folder / "linger"
        linger.touch()
        return answer(client or self.client, lambda: (fault(), linger.unlink()))

    def set_fault(self, name, kind):
        (self.processes.folder / f"{name}.fault").write_text(kind)

    def wait_until_stuck(self, name):
        marker = self.processes.folder / f"{name}.fault.waiting"
        marker.unlink(missing_ok=True)
        wait_until(marker.exists)


class TwoWorkers:
    """A cluster that serves no model of its own."""

    def __init__(self, processes, client):
        self.processes, self.client = processes, client
        processes.broker()
        processes.worker("a")
        processes.worker("b")

        def have_joined():
            return [worker["state"] for worker in client.status()["workers"]] == ["ready"] * 2

        wait_until(have_joined, READY_SECONDS)

    @contextmanager
    def serving(self, model, *options):
        """Give the client, while the model is split over both."""
        broker = "--broker", self.processes.address
        loaded = self.processes.run("load", model, "--stages", 2, *options, *broker)
        try:
            assert loaded.returncode == 0, loaded.stderr
            assert len(self.client.status()["models"][-1]["shards"]) == 2
            yield self.client
        finally:
            self.processes.run("unload", model, *broker)


@pytest.fixture(scope="session")
def two_workers(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("two")) as processes,
        Client(processes.address, connect_timeout=READY_SECONDS) as client,
    ):
        yield TwoWorkers(processes, client)


@pytest.fixture
def hosts():
    with three_hosts() as prefixes:
        yield prefixes


@pytest.fixture
def rig(processes):
    with Client(processes.address) as client:
        yield Rig(processes, client)
