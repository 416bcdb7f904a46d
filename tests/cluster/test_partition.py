"""A broker on the hub and a worker on each of its two links, which fail."""

import json
import re
import subprocess
import sys

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.checkpoint.sources import open_repository
from shardctl.shared.protocol.options import ServeOptions
from tests.cli.outcomes import reply_of
from tests.cluster.hosts import HUB
from tests.exhaustive import exhaustive
from tests.models import SMOL, TINY
from tests.processes import READY_SECONDS, SHARDCTL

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


@exhaustive
def test_answers_survive_a_partition_and_its_healing(hosts, processes, pytestconfig):
    resolver = CheckpointResolver()
    model = resolver.describe(ServeOptions(SMOL))
    resolver.open_tokenizer(model)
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


@exhaustive
def test_ranks_that_cannot_reach_each_other_say_so_and_make_a_pipeline(hosts, processes):
    for port in ("to-a", "to-b"):
        subprocess.run([*hosts["hub"], "ip", "link", "set", port, "type", "bridge_slave", "isolated", "on"], check=True)
    options = ("--broker", f"{HUB}:{processes.port}", "--key", processes.keys()["cluster"])
    order = ("--model", TINY, "--min-workers", 2, "--stages", 1, "--tensor-parallel", 2)
    processes.broker("--host", HUB, *order, program=hosts["hub"] + SHARDCTL)
    for host in "ab":
        processes.worker(host, *options, program=hosts[host] + SHARDCTL)

    def run(*arguments):
        return processes.run(*arguments, *options, program=hosts["hub"] + SHARDCTL)

    assert len(reply_of(run("generate", "Hi", "--max-tokens=4", "--temperature=0", "--json"))["tokens"]) == 4
    (model,) = reply_of(run("status", "--json"))["models"]
    assert sorted((shard["worker"], shard["rank"]) for shard in model["shards"]) == [("a", 0), ("b", 0)]
    assert re.fullmatch(r"It runs as a pipeline: .* has no link to 10\.77\.0\.[23]:\d+\.", model["note"])
    assert "It runs as a pipeline" in run("status").stdout
