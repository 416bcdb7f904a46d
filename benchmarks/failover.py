"""How long four streams pause when a process is lost, and whether their tokens change.

Run as `python -m benchmarks.failover`.
"""

import itertools
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.processes import Process, Processes
from benchmarks.results import spread
from shardctl import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 3

_REPEATS = 5
_STREAMS = 4
_TOKENS = 32
_FAULT_AT_TOKEN = 10


class Cluster:
    """Three workers of one thread, each of which can be lost and replaced."""

    def __init__(self, processes: Processes, client: Client) -> None:
        self._processes = processes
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
        return self._processes.broker("--model", MODEL, "--min-workers", WORKERS, "--stages", WORKERS)


def main() -> None:
    with Processes() as processes, Client(processes.address) as client:
        cluster = Cluster(processes, client)
        faults: dict[str, Callable[[], None]] = {
            "None": lambda: None,
            "SIGKILL of the first worker": partial(cluster.signal_stage, 0, signal.SIGKILL),
            "SIGKILL of the middle worker": partial(cluster.signal_stage, 1, signal.SIGKILL),
            "SIGKILL of the last worker": partial(cluster.signal_stage, 2, signal.SIGKILL),
            "SIGSTOP of the middle worker": partial(cluster.signal_stage, 1, signal.SIGSTOP),
            "SIGKILL and restart of the broker": cluster.restart_broker,
        }
        cluster.wait_until_whole()
        expected, _ = _answer(client, faults["None"])
        print("| Fault | Longest pause, s | Same tokens |\n|---|---|---|")
        for name, fault in faults.items():
            runs = []
            for _ in range(_REPEATS):
                cluster.wait_until_whole()
                runs.append(_answer(client, fault))
            pauses = [pause for _, pause in runs]
            same = [tokens for tokens, _ in runs].count(expected)
            print(f"| {name} | {spread(pauses, 2)} | {same} of {_REPEATS} |", flush=True)


def _answer(client: Client, fault: Callable[[], None]) -> tuple[list[list[int]], float]:
    """Return each stream's tokens, and the longest wait between two tokens of any."""

    def follow(stream: int) -> list[tuple[int, float]]:
        prompt = [{"role": "user", "content": f"Tell me a story about the number {stream}."}]
        arrivals = []
        for event in client.stream(prompt, seed=stream, temperature=0.9, max_tokens=_TOKENS, ignore_eos=True):
            if event.token is not None:
                arrivals.append((event.token, time.perf_counter()))
                if stream == 0 and len(arrivals) == _FAULT_AT_TOKEN:
                    fault()
        return arrivals

    with ThreadPoolExecutor(_STREAMS) as pool:
        streams = list(pool.map(follow, range(_STREAMS)))
    pause = max(later - earlier for stream in streams for (_, earlier), (_, later) in itertools.pairwise(stream))
    return [[token for token, _ in stream] for stream in streams], pause


if __name__ == "__main__":
    main()
