"""Real processes on a machine with the simulated card, which holds half of the tiny model."""

import signal

import psutil
import pytest

from shardctl import Client
from tests.cli.outcomes import assert_fails, reply_of
from tests.cluster.streams import stages, totals, wait_for_stages
from tests.engines import need
from tests.exhaustive import exhaustive
from tests.models import TINY, tiny_case
from tests.processes import READY_SECONDS, wait_until
from tests.simulated_gpu.machine import GpuMachine

pytestmark = exhaustive

MODEL = "--model", TINY, "--dtype", "f32", "--context", 256, "--kv-tokens", 8192, "--draft", "off"
CASE = tiny_case()
ASK = "run", "Hi", *MODEL, "--max-tokens", 4, "--temperature", 0, "--json"


@pytest.fixture
def machine(tmp_path):
    need("tinygrad")
    return GpuMachine(tmp_path / "machine", usable_bytes=[5_200_000])


@pytest.fixture
def client(processes):
    with Client(processes.address, connect_timeout=READY_SECONDS) as client:
        yield client


def tokens_despite(fault, client, machine):
    machine.slow_down()
    tokens = []
    for event in client.stream(CASE["prompt_ids"], temperature=0, max_tokens=len(CASE["tokens"]), ignore_eos=True):
        tokens += [] if event.token is None else [event.token]
        if len(tokens) == 3:
            fault()
            machine.speed_up()
    return tokens


def workers(client):
    return {worker["name"]: worker for worker in client.status()["workers"] if worker["state"] == "ready"}


def test_one_worker_command_lends_both_and_the_processor_outlives_the_card(processes, client, machine):
    processes.broker(*MODEL, "--min-workers", 2)
    worker = processes.start("worker", "--broker", processes.address, "--name", "pc", env=machine.env)
    wait_for_stages(client, 2)
    layers = {shard["worker"]: len(range(*shard["layers"])) for shard in client.status()["models"][0]["shards"]}
    assert layers == {"pc": 2, "pc-cpu": 2}
    assert {name: each["device"] for name, each in workers(client).items()} == {"pc": "CUDA:0", "pc-cpu": "cpu"}

    assert tokens_despite(machine.fail, client, machine) == CASE["tokens"]
    assert (totals(client)["failovers"], stages(client), list(workers(client))) == (1, ["pc-cpu"], ["pc-cpu"])

    children = psutil.Process(worker.pid).children()
    worker.send_signal(signal.SIGINT)
    assert worker.wait(READY_SECONDS) == 1
    assert not any(child.is_running() for child in children)
    (error,) = [line for line in worker.log.read_text().splitlines() if line.startswith(("Error", "Traceback"))]
    assert "CUDA:0 has stopped working: CUDA Error 719" in error


def test_a_pipeline_of_a_card_and_a_processor_survives_the_loss_of_either(processes, client, machine):
    processes.broker(*MODEL, "--min-workers", 2, "--stages", 2)
    card = processes.worker("card", "--device", "CUDA:0", "--memory", "5200kB", env=machine.env)
    first = processes.worker("a", "--engine", "cpu")
    wait_for_stages(client, 2)
    processes.worker("spare", "--engine", "cpu")
    wait_until(lambda: "spare" in workers(client), READY_SECONDS)

    assert tokens_despite(first.kill, client, machine) == CASE["tokens"]
    assert (totals(client)["failovers"], sorted(stages(client))) == (1, ["card", "spare"])
    assert tokens_despite(card.kill, client, machine) == CASE["tokens"]
    assert (totals(client)["failovers"], stages(client)) == (2, ["spare"])


def test_run_divides_a_model_that_the_card_cannot_hold(processes, machine):
    together = processes.run(*ASK, env=machine.env)
    assert "worker-1" in together.stderr and "worker-cpu" in together.stderr

    machine.fail(status=2)
    without = processes.run(*ASK, env=machine.env)
    assert "CUDA:0 (Simulated Card) is not used. CUDA:0 is out of memory" in without.stderr
    assert reply_of(together)["tokens"] == reply_of(without)["tokens"]
    assert_fails(processes.run(*ASK, "--device", "CUDA:0", "--with-cpu", env=machine.env), 1, "out of memory")


def test_a_machine_with_two_cards_is_drained_by_its_name(processes, client, tmp_path):
    need("tinygrad")
    machine = GpuMachine(tmp_path / "machine", usable_bytes=[8 * 10**9, 4 * 10**9])
    processes.broker()
    worker = processes.start("worker", "--broker", processes.address, "--name", "pc", env=machine.env)
    wait_until(lambda: len(workers(client)) == 3, READY_SECONDS)
    devices = {name: each["device"] for name, each in workers(client).items()}
    assert devices == {"pc": "CUDA:0", "pc-2": "CUDA:1", "pc-cpu": "cpu"}
    client.drain("pc")
    assert worker.wait(READY_SECONDS) == 0


def test_up_leaves_the_processor_empty_when_the_card_holds_it_all(processes, client, tmp_path):
    need("tinygrad")
    machine = GpuMachine(tmp_path / "machine")
    up = processes.start("up", *MODEL, "--port", processes.port, "--no-http", env=machine.env)
    wait_until(lambda: len(workers(client)) == 2 and stages(client), READY_SECONDS)
    assert (sorted(workers(client)), stages(client)) == (["worker-1", "worker-cpu"], ["worker-1"])
    children = psutil.Process(up.pid).children()
    up.send_signal(signal.SIGINT)
    assert up.wait(READY_SECONDS) == 0
    assert not any(child.is_running() for child in children)
