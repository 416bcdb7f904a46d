"""How long streams pause when a process is lost, and whether their tokens change.

Run as `python -m benchmarks.failover` for four short streams, or with `--context 4000` for one after a long prompt.
With `--standby`, the broker is one of a pair, and the active one is lost.
"""

import argparse
import itertools
import random
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.models import SMOL
from benchmarks.processes import Process, Processes
from benchmarks.results import spread
from shardctl import Client
from shardctl.client.keywords import Prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 3

_STREAMS = 4
_TOKENS = 32
_FAULT_AT_TOKEN = 10
_PROMPT_IDS = range(100, 40_000)  # ordinary tokens


class Cluster:
    """Three workers of one thread, each of which can be lost and replaced."""

    def __init__(self, processes: Processes, client: Client, model: str = MODEL) -> None:
        self._processes = processes
        self._model = model
        self._client = client
        self.broker = self._start_broker()
        self.workers: dict[str, Process] = {name: processes.worker(name) for name in "abc"}

    def signal_stage(self, stage: int, number: signal.Signals) -> None:
        shards = self._client.status()["models"][0]["shards"]
        self.workers[shards[stage % len(shards)]["worker"]].send_signal(number)

    def restart_broker(self) -> None:
        self.broker.kill()
        self.broker.wait()
        self.broker = self._start_broker()

    def heal(self) -> None:
        for name, worker in self.workers.items():
            if worker.poll() is None:
                worker.send_signal(signal.SIGCONT)
            else:
                self.workers[name] = self._processes.worker(name)

    def wait_until_whole(self) -> None:
        self._client.wait_ready(timeout=300)
        while len(self._client.status()["models"][0]["shards"]) < WORKERS:
            self.heal()
            time.sleep(0.1)
        self._client.wait_ready(timeout=300)

    def _start_broker(self) -> Process:
        return self._processes.broker("--model", self._model, "--min-workers", WORKERS, "--stages", WORKERS)


class Pair:
    """A standby beside a cluster's broker. The two take turns, since the one that was lost comes back to stand by."""

    def __init__(self, cluster: Cluster, processes: Processes, other: Processes, client: Client) -> None:
        self._cluster = cluster
        self._client = client
        self._machines = {machine.address: machine for machine in (processes, other)}
        standby = other.broker("--standby-for", processes.address)
        self._brokers = {processes.address: cluster.broker, other.address: standby}
        self._active = processes.address

    def signal_active(self, number: signal.Signals) -> None:
        self._brokers[self._active].send_signal(number)

    def wait_until_whole(self) -> None:
        for address, broker in self._brokers.items():
            if broker.poll() is None:
                broker.send_signal(signal.SIGCONT)
            else:
                self._brokers[address] = self._machines[address].broker()
        self._cluster.wait_until_whole()
        deadline = time.monotonic() + 300
        while not (standby := self._client.status()["standby"]) or standby["state"] != "ready":
            if time.monotonic() > deadline:
                raise TimeoutError(f"The standby is not ready: {standby}")
            time.sleep(0.1)
        (self._active,) = self._brokers.keys() - {standby["address"]}


def main() -> None:
    options = _parse_arguments()
    prompts: list[Prompt]
    if options.context:
        prompts = [random.Random(0).choices(_PROMPT_IDS, k=options.context)]
    else:
        prompts = [[{"role": "user", "content": f"Tell me a story about the number {n}."}] for n in range(_STREAMS)]
    with Processes() as processes, ExitStack() as stack, Client(processes.address, connect_timeout=300) as client:
        cluster = Cluster(processes, client, SMOL if options.context else MODEL)
        faults: dict[str, Callable[[], None]] = {
            "None": lambda: None,
            "SIGKILL of the first worker": partial(cluster.signal_stage, 0, signal.SIGKILL),
            "SIGKILL of the middle worker": partial(cluster.signal_stage, 1, signal.SIGKILL),
            "SIGKILL of the last worker": partial(cluster.signal_stage, 2, signal.SIGKILL),
            "SIGSTOP of the middle worker": partial(cluster.signal_stage, 1, signal.SIGSTOP),
            "SIGKILL and restart of the broker": cluster.restart_broker,
        }
        if options.context:  # each run takes long, and which worker is lost makes little difference
            for name in ("SIGKILL of the first worker", "SIGKILL of the last worker", "SIGSTOP of the middle worker"):
                del faults[name]
        cluster.wait_until_whole()
        whole: Cluster | Pair = cluster
        if options.standby:
            whole = pair = Pair(cluster, processes, stack.enter_context(Processes()), client)
            faults = {
                "None": lambda: None,
                "SIGKILL of the broker, with a standby": partial(pair.signal_active, signal.SIGKILL),
                "SIGSTOP of the broker, with a standby": partial(pair.signal_active, signal.SIGSTOP),
            }
        expected, _ = _answer(client, prompts, faults["None"])
        print("| Fault | Longest pause, s | Same tokens |\n|---|---|---|")
        for name, fault in faults.items():
            runs = []
            for _ in range(options.repeats):
                whole.wait_until_whole()
                runs.append(_answer(client, prompts, fault))
            pauses = [pause for _, pause in runs]
            same = [tokens for tokens, _ in runs].count(expected)
            print(f"| {name} | {spread(pauses, 2)} | {same} of {options.repeats} |", flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--context", type=int, metavar="TOKENS", help="run one stream of SmolLM2-360M after so many")
    parser.add_argument("--standby", action="store_true", help="lose the active broker of a pair")
    parser.add_argument("--repeats", type=int, default=5, help="of each fault (default: %(default)s)")
    options = parser.parse_args()
    if options.repeats < 1 or (options.context is not None and options.context < 1):
        parser.error("--repeats and --context must be at least 1")
    return options


def _answer(client: Client, prompts: Sequence[Prompt], fault: Callable[[], None]) -> tuple[list[list[int]], float]:
    """Return each stream's tokens, and the longest wait between two tokens of any."""

    def follow(stream: int) -> list[tuple[int, float]]:
        prompt = prompts[stream]
        arrivals = []
        for event in client.stream(prompt, seed=stream, temperature=0.9, max_tokens=_TOKENS, ignore_eos=True):
            if event.token is not None:
                arrivals.append((event.token, time.perf_counter()))
                if stream == 0 and len(arrivals) == _FAULT_AT_TOKEN:
                    fault()
        return arrivals

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(follow, range(len(prompts))))
    pause = max(later - earlier for stream in streams for (_, earlier), (_, later) in itertools.pairwise(stream))
    return [[token for token, _ in stream] for stream in streams], pause


if __name__ == "__main__":
    main()
