"""Two real brokers, of which one is lost at a time."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from shardctl import AsyncClient, BrokerError, Client, ModelError
from shardctl.shared.net.address import Address
from shardctl.shared.net.broker_choice import KnownBrokers
from shardctl.shared.net.remembered_pairs import PairFile
from tests.adapters import write_adapter
from tests.cli.outcomes import reply_of
from tests.cluster.streams import answer, wait_for_stages
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import READY_SECONDS, SHARDCTL, Processes, wait_until


@pytest.fixture
def other(tmp_path):
    """The standby's machine, with a state folder of its own."""
    (tmp_path / "other").mkdir()
    with Processes(tmp_path / "other") as processes:
        yield processes


def wait_for_log(process, words, times=1):
    wait_until(lambda: process.log.read_text().count(words) >= times, READY_SECONDS)


def carry_keys(processes, other):
    file = processes.folder / "exported"
    assert processes.run("keys", "--export", file).returncode == 0
    assert other.run("keys", "--import", file).returncode == 0


def shards_loaded(rig):
    return sum(worker.log.read_text().count("holding layers") for worker in rig.workers.values())


def test_streams_outlive_a_broker_that_is_killed_for_good(rig, other):
    standby = other.broker("--standby-for", rig.processes.address)
    rig.start("ab")
    wait_for_log(standby, "ready to take over")
    undisturbed = answer(rig.client)
    with Client(other.address) as pointed_at_the_standby:
        assert answer(pointed_at_the_standby) == undisturbed

    assert rig.answer_despite(rig.broker.kill) == undisturbed
    assert "active in term 2" in standby.log.read_text()
    assert shards_loaded(rig) == 2

    # A process that starts now has only the lost broker's address, and what this machine has noted of the pair.
    status = reply_of(rig.processes.run("status", "--json", "--broker", rig.processes.address))
    assert status["standby"] == {"address": rig.processes.address, "state": "lost", "problem": None}


@exhaustive
def test_a_standby_inherits_every_kind_of_model_from_a_frozen_broker_and_gives_them_back(rig, other, tmp_path):
    processes, client = rig.processes, rig.client
    standby = other.broker("--standby-for", processes.address)
    rig.start("ab")
    plain = answer(client)
    client.load(TINY, name=["tuned", "mine"], adapter=write_adapter(tmp_path / "adapter"), on_demand=True, default=True)
    tuned = answer(client)
    assert tuned != plain

    def stored(machine):
        state = json.loads((machine.home / "state" / f"broker-{machine.port}.json").read_text())
        return {field: state.get(field) for field in ("models", "other_names", "default")}

    wait_until(lambda: stored(other)["default"] == "tuned" and stored(other) == stored(processes))
    wait_until(lambda: client.status()["standby"]["state"] == "ready")
    assert rig.answer_despite(lambda: rig.broker.send_signal(signal.SIGSTOP)) == tuned
    assert (answer(client, model="mine"), answer(client, model=TINY)) == (tuned, plain)
    rig.broker.send_signal(signal.SIGCONT)
    wait_for_log(rig.broker, "ready to take over")
    shown = processes.run("status", "--broker", processes.address, env={"COLUMNS": "400"}).stdout
    assert f"The standby at {processes.address} is " in shown

    async def stream_despite(fault):
        async with AsyncClient(processes.address) as asynchronous:
            tokens = []
            async for event in asynchronous.stream("Hi", seed=1, max_tokens=100, ignore_eos=True):
                tokens.append(event.token)
                if len(tokens) == 10:
                    fault()
            return tokens

    undisturbed = asyncio.run(stream_despite(lambda: None))
    linger = processes.folder / "linger"
    linger.touch()
    assert asyncio.run(stream_despite(lambda: (standby.kill(), linger.unlink()))) == undisturbed
    assert "active in term 3" in rig.broker.log.read_text()
    assert answer(client) == tuned


@exhaustive
def test_a_batch_outlives_a_takeover(rig, other, tmp_path):
    processes = rig.processes
    standby = other.broker("--standby-for", processes.address)
    rig.start("a")
    wait_for_log(standby, "ready to take over")
    prompts, calm, disturbed = (tmp_path / name for name in ("prompts", "calm", "disturbed"))
    prompts.write_text("".join(f"Tell me a story about the number {number}.\n" for number in range(24)))
    command = ("batch", prompts, "--broker", processes.address, "--seed", 7, "--max-tokens", 16, "--concurrency", 4)
    assert processes.run(*command, "--output", calm).returncode == 0

    linger = processes.folder / "linger"
    linger.touch()
    batch = processes.start(*command, "--output", disturbed)
    wait_until(lambda: disturbed.exists() and b"\n" in disturbed.read_bytes(), READY_SECONDS)
    rig.broker.kill()
    assert disturbed.read_bytes() != calm.read_bytes()
    linger.unlink()
    assert batch.wait(READY_SECONDS) == 0
    assert disturbed.read_bytes() == calm.read_bytes()


def test_a_broker_that_has_only_taken_the_port_of_a_former_standby_is_not_used(processes, other, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(processes.home))
    given = Address.parse(processes.address)
    PairFile(given, None).save(KnownBrokers(given, learnt=(Address.parse(other.address),)))
    wait_for_log(other.broker(), "is listening")
    with Client(processes.address, connect_timeout=3) as client, pytest.raises(BrokerError, match=processes.address):
        client.status()
    assert PairFile(given, None).others == ()


@exhaustive
def test_with_keys_the_brokers_take_turns_and_the_list_follows(rig, other):
    processes = rig.processes
    carry_keys(processes, other)
    key = processes.keys()["cluster"]
    command_line = ("--model", TINY, "--min-workers", 2, "--stages", 2, "--require-key")
    first = processes.broker(*command_line)
    for name in "ab":
        rig.add(name, "--key", key)
    with Client(processes.address, key, connect_timeout=READY_SECONDS) as client:
        wait_for_stages(client, 2)
        second = other.start("broker", "--port", other.port, "--standby-for", processes.address)
        wait_for_log(second, "ready to take over")
        headers = {"Authorization": f"Bearer {key}"}

        def listed_by_the_second():
            return [
                model["id"] for model in httpx.get(f"{other.url}/v1/models", headers=headers, timeout=60).json()["data"]
            ]

        assert listed_by_the_second() == [TINY]
        undisturbed = answer(client)
        with ThreadPoolExecutor(1) as pool:
            asked_in_the_pause = []

            def freeze_and_ask():
                first.send_signal(signal.SIGSTOP)
                time.sleep(0.3)  # until the gateway's last status is too old to use
                request = {"json": {"prompt": "Hi", "max_tokens": 2}, "headers": headers, "timeout": 60}
                asked_in_the_pause.append(pool.submit(httpx.post, f"{other.url}/v1/completions", **request))

            assert rig.answer_despite(freeze_and_ask, client) == undisturbed
        response = asked_in_the_pause[0].result()
        assert response.status_code == 200, response.text
        loaded = other.run("load", TINY, "--name", "later", "--dtype", "q8", "--broker", other.address)
        assert loaded.returncode == 0, loaded.stderr
        wait_until(lambda: listed_by_the_second() == [TINY, "later"])
        first.send_signal(signal.SIGCONT)
        wait_for_log(first, "active in term 2")

        first.kill()
        first.wait()
        first = processes.broker(*command_line)
        wait_for_log(first, "ready to take over")
        rig.add("c", "--key", key)  # pointed at the broker that stands by
        wait_until(lambda: len(client.status()["workers"]) == 3, READY_SECONDS)
        assert rig.answer_despite(second.kill, client) == undisturbed
        assert "active in term 3" in first.log.read_text()
        assert [model["id"] for model in client.status()["models"]] == [TINY, "later"]

    # On the lost broker's machine, a command still needs neither a key nor the other address.
    assert len(reply_of(other.run("status", "--json", "--broker", other.address))["workers"]) == 3


@exhaustive
def test_a_gateway_that_has_had_no_request_follows_a_takeover(rig, other):
    standby = other.broker("--standby-for", rig.processes.address)
    rig.start("a")
    wait_for_log(standby, "ready to take over")
    rig.processes.start("gateway", "--broker", rig.processes.address, "--http-port", rig.processes.port + 2)

    def serves_its_page():
        try:
            return httpx.get(rig.processes.url, timeout=60).is_success
        except httpx.ConnectError:
            return False

    wait_until(serves_its_page, READY_SECONDS)
    rig.broker.kill()
    wait_for_log(standby, "active in term 2")
    body = {"model": "default", "prompt": "Hi", "max_tokens": 2}
    assert httpx.post(f"{rig.processes.url}/v1/completions", json=body, timeout=60).status_code == 200


@exhaustive
def test_a_standby_says_when_it_lacks_a_models_files_and_takes_a_copy(rig, other, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    rig.start("a", model=str(folder))
    undisturbed = answer(rig.client)
    shutil.rmtree(folder)
    standby = other.broker("--standby-for", rig.processes.address)
    wait_for_log(standby, f"The model folder {folder} does not exist on this machine")
    shutil.copytree(TINY, folder, copy_function=shutil.copyfile)  # with other times
    wait_for_log(standby, "ready to take over")
    assert rig.answer_despite(rig.broker.kill) == undisturbed

    shutil.rmtree(folder)
    wait_for_log(rig.processes.broker(), "does not exist on this machine")
    standby.kill()
    with pytest.raises(ModelError, match="does not exist on this machine"):
        answer(rig.client)


@exhaustive
def test_a_standby_that_cannot_be_one_says_why(processes, other, tmp_path):
    def refusal(machine, *options):
        ended = machine.run("broker", "--port", machine.port, "--no-http", *options)
        assert ended.returncode in (1, 2)
        return " ".join(ended.stderr.split())

    assert "neither --model" in refusal(other, "--standby-for", processes.address, "--model", TINY)
    assert "for itself" in refusal(other, "--standby-for", other.address)
    wait_for_log(processes.broker("--require-key"), "is listening")
    assert "keys --export" in refusal(other, "--standby-for", processes.address)
    carry_keys(processes, other)
    wait_for_log(other.broker("--standby-for", processes.address), "standing by")
    (tmp_path / "third").mkdir()
    with Processes(tmp_path / "third") as third:
        carry_keys(processes, third)
        assert "a pair has only two" in refusal(third, "--standby-for", processes.address)


# The brokers are on a and b. The client lives on the hub, beside the workers, so it is a script.
SCENARIO = """
import json, subprocess, sys
from pathlib import Path
from shardctl import Client
from tests.cluster.streams import answer, wait_for_stages
from tests.processes import wait_until

address, key, linger, first_log = *sys.argv[1:3], *map(Path, sys.argv[3:])

def link(port, *state):
    subprocess.run(["ip", "link", "set", port, *state], check=True)

def isolate(state):
    for port in ("to-a", "to-b"):
        link(port, "type", "bridge_slave", "isolated", state)

def despite(fault):
    linger.touch()
    return answer(client, lambda: (fault(), linger.unlink()))

def wait_for_first(words):
    wait_until(lambda: words in first_log.read_text())

with Client(address, key) as client:
    wait_for_stages(client, 2)
    seen = [answer(client)]
    isolate("on")
    wait_for_first("does not answer")
    seen.append(despite(lambda: isolate("off")))
    seen.append(despite(lambda: link("to-a", "nomaster")))
    seen.append(despite(lambda: link("to-a", "master", "lan")))
    wait_for_first("standing by")
    print(json.dumps([*seen, answer(client)]))
"""


@exhaustive
def test_a_partition_between_the_brokers_loses_no_request_and_leaves_one_active(hosts, rig, other, pytestconfig):
    processes = rig.processes
    carry_keys(processes, other)
    keys = processes.keys()
    address = f"10.77.0.2:{processes.port}"
    listening = ("broker", "--host", "0.0.0.0", "--port", processes.port, "--no-http")
    order = ("--model", TINY, "--min-workers", 2, "--stages", 2)
    first = processes.start(*listening, *order, program=hosts["a"] + SHARDCTL)
    second = other.start(*listening, "--standby-for", address, program=hosts["b"] + SHARDCTL)
    for name in "ab":
        rig.add(name, "--broker", address, "--key", keys["cluster"], prefix=hosts["hub"])
    wait_for_log(second, "ready to take over")

    arguments = (address, keys["client"], processes.folder / "linger", first.log)
    command = [*hosts["hub"], sys.executable, "-c", SCENARIO, *arguments]
    undisturbed, *disturbed = json.loads(
        subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=READY_SECONDS)
    )
    assert disturbed == [undisturbed] * 4
    assert second.log.read_text().count("active in term 2") == 1
    assert "term 3" not in first.log.read_text() + second.log.read_text()

    # Whichever of the two a key finds, it leads to the workers.
    for host in "ab":
        found = other.run("status", "--json", "--key", keys["client"], program=hosts[host] + SHARDCTL)
        assert len(reply_of(found)["workers"]) == 2
    second.kill()
    found = other.run(
        "generate", "Hi", "--max-tokens=2", "--json", "--key", keys["client"], program=hosts["b"] + SHARDCTL
    )
    assert reply_of(found)["tokens"]
