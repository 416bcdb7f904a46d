"""Steady requests with a fault every 20 s: is any lost or changed, and does each process's memory level off?

Run as `python -m benchmarks.soak [--minutes 10]`.
"""

import argparse
import itertools
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.failover import Cluster
from benchmarks.processes import Process, Processes
from shardctl import Client, ShardctlError

_FAULT_SECONDS = 20
# Longer than a heartbeat may be late, so that a frozen worker is really given up.
_HEAL_SECONDS = 8
_STREAMS = 4
_PROMPTS = 24
# The broker's faults come first, and worker a is never killed, so that both live long enough to show a leak.
_FIRST_FAULTS = ("restart the broker", "kill b", "restart the broker")
_LATER_FAULTS = ("kill b", "freeze a", "terminate c", "freeze b", "kill c", "freeze the broker")
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    rounds = max(round(parser.parse_args().minutes * 60 / _FAULT_SECONDS), 1)
    with Processes() as processes, Client(processes.address) as client, ThreadPoolExecutor(_STREAMS) as pool:
        cluster = Cluster(processes, client)
        cluster.wait_until_whole()
        expected = list(pool.map(lambda number: _ask(client, number), range(_PROMPTS)))
        ending = threading.Event()
        askers = [pool.submit(_keep_asking, client, expected, seed, ending) for seed in range(_STREAMS)]
        try:
            memory = _cause_faults(cluster, rounds)
        finally:
            ending.set()
        outcomes = sum((asker.result() for asker in askers), Counter[str]())
    print(f"{rounds} faults; requests: {dict(outcomes)}")
    print("| Process | Private memory in MB, each minute of its life |\n|---|---|")
    for (name, _), readings in memory.items():
        if len(readings) > 1:
            print(f"| {name} | {', '.join(f'{reading / 1e6:.0f}' for reading in readings)} |")
    if set(outcomes) != {"same"}:
        sys.exit("Some requests were lost or changed.")


def _cause_faults(cluster: Cluster, rounds: int) -> dict[tuple[str, int], list[int]]:
    memory = defaultdict(list)
    faults = itertools.chain(_FIRST_FAULTS, itertools.cycle(_LATER_FAULTS))
    for number, fault in enumerate(itertools.islice(faults, rounds), 1):
        verb, *_, name = fault.split()
        if verb == "restart":
            cluster.restart_broker()
        else:
            _members(cluster)[name].send_signal(_SIGNALS[verb])
        time.sleep(_HEAL_SECONDS)
        cluster.broker.send_signal(signal.SIGCONT)
        cluster.heal()
        time.sleep(_FAULT_SECONDS - _HEAL_SECONDS)
        if number % (60 // _FAULT_SECONDS) == 0:
            pids = {name: process.pid for name, process in _members(cluster).items()}
            for name, pid in (pids | {"client": psutil.Process().pid}).items():
                # Without mapped weights, whose size depends on which layers a worker has at the moment.
                usage = psutil.Process(pid).memory_info()
                memory[name, pid].append(usage.rss - usage.shared)
    return memory


def _members(cluster: Cluster) -> dict[str, Process]:
    return cluster.workers | {"broker": cluster.broker}


def _keep_asking(client: Client, expected: list[list[int]], seed: int, ending: threading.Event) -> Counter[str]:
    choices = random.Random(seed)
    outcomes = Counter[str]()
    while not ending.is_set():
        number = choices.randrange(_PROMPTS)
        try:
            outcomes["same" if _ask(client, number) == expected[number] else "changed"] += 1
        except ShardctlError as error:
            outcomes[f"lost: {error}"] += 1
    return outcomes


def _ask(client: Client, number: int) -> list[int]:
    prompt = [{"role": "user", "content": f"Story {number}: " + "tell me more about it, " * (number % 6)}]
    return client.generate(
        prompt, temperature=0.9, ignore_eos=True, timeout=120, max_tokens=8 + number, seed=number
    ).tokens


if __name__ == "__main__":
    main()
