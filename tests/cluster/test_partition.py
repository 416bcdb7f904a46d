"""Three hosts in network namespaces of their own: a hub with the broker, and a worker on each of its two links."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from shardctl.broker.library import CheckpointLibrary
from shardctl.shared.options import ModelOrder
from shardctl.shared.repository import open_repository
from tests.models import SMOL
from tests.processes import READY_SECONDS, SHARDCTL

HUB = "10.77.0.1"

# The client has to live in the hub's namespace too, so it is a script. Unplugging b from the bridge drops its
# packets without telling either side.
SCENARIO = """
import json, subprocess, sys
from shardctl import Client
from tests.cluster.streams import answer, stages, totals, wait_for_stages

def link(*state):
    subprocess.run(["ip", "link", "set", "to-b", *state], check=True)

with Client(sys.argv[1], sys.argv[2]) as client:
    wait_for_stages(client, 2)
    seen = {"undisturbed": answer(client), "cut": answer(client, lambda: link("nomaster"))}
    seen |= {"stages while cut": stages(client), "failovers": totals(client)["failovers"]}
    link("master", "lan")
    wait_for_stages(client, 2)
    print(json.dumps(seen | {"healed": answer(client)}))
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Return the command prefix for each host. The namespaces have no way out."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    spaces = {host: f"shardctl-{os.getpid()}-{host}" for host in ("hub", "a", "b")}
    made = []
    try:
        for space in spaces.values():
            try:
                ip("netns", "add", space)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode().strip()}")
            made.append(space)
            ip("-n", space, "link", "set", "lo", "up")
        hub = spaces["hub"]
        ip("-n", hub, "link", "add", "lan", "address", "02:00:00:77:00:01", "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{HUB}/24", "dev", "lan")
        for number, host in enumerate("ab", 2):
            ip("-n", hub, "link", "add", f"to-{host}", "type", "veth", "peer", "name", "eth0", "netns", spaces[host])
            ip("-n", hub, "link", "set", f"to-{host}", "master", "lan", "up")
            ip("-n", spaces[host], "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", spaces[host], "link", "set", "eth0", "up", "multicast", "off")
        yield {host: ["ip", "netns", "exec", space] for host, space in spaces.items()}
    finally:
        for space in made:
            ip("netns", "delete", space)


def test_answers_survive_a_partition_and_its_healing(hosts, processes, pytestconfig):
    library = CheckpointLibrary()
    model = library.describe(ModelOrder(SMOL))
    library.reader(model)
    open_repository(model.source).fetch("model.safetensors")  # the hosts have no internet
    offline, address, keys = {"HF_HUB_OFFLINE": "1"}, f"{HUB}:{processes.port}", processes.keys()

    processes.broker(
        "--host", HUB, "--model", SMOL, "--min-workers", 2, "--stages", 2, program=hosts["hub"] + SHARDCTL, env=offline
    )
    for host in "ab":
        options = ("--broker", address, "--key", keys["cluster"])
        processes.worker(host, *options, program=hosts[host] + SHARDCTL, env=offline)
    command = [*hosts["hub"], sys.executable, "-c", SCENARIO, address, keys["client"]]
    seen = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=READY_SECONDS))

    assert seen["cut"] == seen["healed"] == seen["undisturbed"]
    assert (seen["stages while cut"], seen["failovers"]) == (["a"], 1)
