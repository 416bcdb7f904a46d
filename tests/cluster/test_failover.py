"""SmolLM2 on three real workers: whatever is lost in the middle of four answers, they go on unchanged."""

import signal
import time

import pytest

from shardctl import Client
from shardctl.shared.net.heartbeat import SILENCE_SECONDS
from tests.cluster.streams import STREAMS, TOKENS, answer, is_empty, stages, totals, wait_for_stages
from tests.exhaustive import exhaustive, matrix
from tests.models import SMOL
from tests.processes import Processes, wait_until


class Trio:
    def __init__(self, processes, client):
        self.processes, self.client = processes, client
        self.broker = processes.broker("--model", SMOL, "--min-workers", 3, "--stages", 3)
        self.workers = {name: processes.worker(name) for name in "abc"}
        wait_for_stages(client, 3)
        self.undisturbed = answer(client, prefix_cache=False)

    def mend(self):
        for name, worker in self.workers.items():
            if worker.poll() is not None:
                self.workers[name] = self.processes.worker(name)
        wait_for_stages(self.client, 3)

    def stage(self, index):
        return self.workers[stages(self.client)[index]]

    def survives(self, fault):
        """Also checks that the fault came while tokens were still to be made."""
        before, at_fault = totals(self.client)["generated_tokens"], []

        def strike():
            at_fault.append(totals(self.client)["generated_tokens"] - before)
            fault()

        assert answer(self.client, strike, prefix_cache=False) == self.undisturbed
        assert 10 <= at_fault[0] < STREAMS * (TOKENS - 1)
        wait_until(lambda: is_empty(self.client))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("trio")) as processes, Client(processes.address) as client:
        yield Trio(processes, client)


@pytest.fixture
def trio(started):
    started.mend()
    return started


@matrix("index", [0, 1, 2], quick=[1], ids=["first", "middle", "last"])
def test_a_killed_worker(trio, index):
    victim, failovers = trio.stage(index), totals(trio.client)["failovers"]
    trio.survives(victim.kill)
    assert (len(stages(trio.client)), totals(trio.client)["failovers"]) == (2, failovers + 1)
    wait_until(lambda: trio.client.status()["tokens_per_second"] == 0)  # by then the last frees have gone round
    steps = [worker["steps"] for worker in trio.client.status()["workers"]]
    time.sleep(0.5)
    assert [worker["steps"] for worker in trio.client.status()["workers"]] == steps, "survivors should be idle"


@exhaustive
def test_a_frozen_worker_is_given_up_and_joins_again_when_thawed(trio):
    victim = trio.stage(1)
    try:
        trio.survives(lambda: victim.send_signal(signal.SIGSTOP))
        assert len(stages(trio.client)) == 2
    finally:
        victim.send_signal(signal.SIGCONT)
    wait_for_stages(trio.client, 3)
    assert answer(trio.client, prefix_cache=False) == trio.undisturbed


def test_a_restarted_broker_remembers_the_model_and_workers_keep_their_shards(trio):
    def loads():
        return [worker.log.read_text().count("holding layers") for worker in trio.workers.values()]

    def restart():
        trio.broker.kill()
        trio.broker.wait()
        trio.broker = trio.processes.broker("--min-workers", 3)

    order, loaded = stages(trio.client), loads()
    trio.survives(restart)
    assert (stages(trio.client), loads()) == (order, loaded)
    assert 0 < totals(trio.client)["generated_tokens"] <= STREAMS * TOKENS - 10, "it should resume, not start again"


@exhaustive
def test_sigterm_hands_over(trio):
    victim, failovers = trio.stage(1), totals(trio.client)["failovers"]
    trio.survives(victim.terminate)
    assert (victim.wait(30), totals(trio.client)["failovers"]) == (0, failovers)


def test_drain_hands_over(trio):
    name, failovers = stages(trio.client)[2], totals(trio.client)["failovers"]
    trio.survives(lambda: trio.client.drain(name))
    assert (trio.workers[name].wait(30), totals(trio.client)["failovers"]) == (0, failovers)
    assert name not in stages(trio.client)


@exhaustive
def test_nothing_moves_when_every_process_was_asleep(trio):
    everyone = [*trio.workers.values(), trio.broker]  # the workers wake first, and find the broker silent
    before = stages(trio.client), totals(trio.client)["failovers"], trio.client.status()["models"][0]["transitions"]

    def sleep_and_wake():
        for process in everyone:
            process.send_signal(signal.SIGSTOP)
        time.sleep(SILENCE_SECONDS + 2)
        for process in everyone:
            process.send_signal(signal.SIGCONT)
            time.sleep(0.1)

    trio.survives(sleep_and_wake)
    after = stages(trio.client), totals(trio.client)["failovers"], trio.client.status()["models"][0]["transitions"]
    assert after == before
