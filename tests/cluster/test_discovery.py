"""Multicast, and so only ever inside network namespaces of the test's own."""

import json
import subprocess
import sys

import pytest

from tests.cli.outcomes import assert_fails, reply_of
from tests.cluster.hosts import HUB
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import SHARDCTL, Processes, wait_until

LISTEN = """
import json, time, zeroconf
with zeroconf.Zeroconf() as network:
    names = set()
    zeroconf.ServiceBrowser(network, "_shardctl._tcp.local.", [lambda name, **_: names.add(name)])
    time.sleep(2)
    found = [network.get_service_info("_shardctl._tcp.local.", name) for name in names]
print(json.dumps([[info.port, info.name, info.text.decode()] for info in found]))
"""


def start_broker(processes, host, port, *options):
    broker = processes.start("broker", "--port", port, "--no-http", *options, program=host + SHARDCTL)
    wait_until(lambda: "is listening" in broker.log.read_text())
    return broker


@exhaustive
def test_a_key_alone_finds_its_own_broker_and_finds_it_again_when_it_moves(hosts, processes, tmp_path):
    (tmp_path / "neighbour").mkdir()
    with Processes(tmp_path / "neighbour") as neighbour:
        keys = processes.keys()
        worker = processes.start("worker", "--key", keys["cluster"], "--threads=1", program=hosts["b"] + SHARDCTL)
        stranger = start_broker(neighbour, hosts["a"], 7700, "--host", "0.0.0.0")
        broker = start_broker(processes, hosts["hub"], 7710, "--host", "0.0.0.0", "--model", TINY)
        ask = ("generate", "Hi", "--max-tokens=4", "--temperature=0", "--json", "--key", keys["client"])
        assert len(reply_of(processes.run(*ask, program=hosts["a"] + SHARDCTL))["tokens"]) == 4
        assert f"joined the broker at {HUB}:7710" in worker.log.read_text()
        start_broker(neighbour, hosts["b"], 7700, "--require-key")  # which the worker now tries first
        broker.kill()
        with pytest.raises(subprocess.TimeoutExpired):
            worker.wait(4)
        start_broker(processes, hosts["hub"], 7720, "--host", HUB)
        wait_until(lambda: f"joined the broker at {HUB}:7720" in worker.log.read_text())
        assert "joined" not in stranger.log.read_text()


def test_only_a_broker_that_others_can_reach_announces_itself_and_never_a_key(hosts, processes):
    keys, hub = processes.keys(), hosts["hub"]
    start_broker(processes, hub, 7710, "--require-key")
    start_broker(processes, hub, 7720, "--host", HUB, "--no-announce")
    status = ("status", "--json", "--key", keys["client"])
    assert_fails(processes.run(*status, program=hosts["a"] + SHARDCTL), 1, "--broker")
    assert reply_of(processes.run(*status, "--broker", f"{HUB}:7720", program=hosts["a"] + SHARDCTL))["workers"] == []

    start_broker(processes, hub, 7730, "--host", HUB)
    ((port, *said),) = json.loads(subprocess.check_output([*hub, sys.executable, "-c", LISTEN]))
    assert port == 7730
    assert not any(key[start : start + 8] in str(said) for key in keys.values() for start in range(12, len(key) - 8))
