import sys
from pathlib import Path

import pytest

from shardctl import Client
from tests.cluster.hosts import three_hosts
from tests.cluster.streams import answer, wait_for_stages
from tests.models import TINY
from tests.processes import wait_until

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

    def add(self, name, *options):
        env = {"FAULT_FILE": str(self.processes.folder / f"{name}.fault")}
        self.workers[name] = self.processes.worker(name, *options, program=FAULTY, env=env)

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


@pytest.fixture
def hosts():
    with three_hosts() as prefixes:
        yield prefixes


@pytest.fixture
def rig(processes):
    with Client(processes.address) as client:
        yield Rig(processes, client)
