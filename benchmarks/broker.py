"""The broker's cost for each token and its ceiling in frames/s, with workers that do no arithmetic.

Run as `python -m benchmarks.broker`.
"""

import statistics
import time

import psutil

from benchmarks.processes import Processes
from shardctl import Client
from shardctl.local import DEFAULT_MODEL

_MODEL = ("--model", DEFAULT_MODEL, "--draft", "off")
_REPEATS = 5
_LAYOUTS = ((1, 1), (2, 1), (2, 8), (2, 64), (8, 8))  # stages, streams
_TOKENS_IN_ALL = 2048


def main() -> None:
    print("| Stages | Streams | Tokens/s | Broker CPU a token, µs | Frames/s | Ceiling, frames/s |")
    print("|---|---|---|---|---|---|")
    for stages, streams in _LAYOUTS:
        with Processes() as processes, Client(processes.address) as client:
            broker = psutil.Process(processes.broker(*_MODEL, "--min-workers", stages, "--stages", stages).pid)
            for number in range(stages):
                processes.python("benchmarks.hollow_worker", processes.address, number)
            client.wait_ready(timeout=300)
            runs = [_measure(client, broker, streams) for _ in range(_REPEATS)]
        cells = (f"{statistics.median(v):,.0f} ({min(v):,.0f}-{max(v):,.0f})" for v in zip(*runs, strict=True))
        print(f"| {stages} | {streams} | {' | '.join(cells)} |", flush=True)


def _measure(client: Client, broker: psutil.Process, streams: int) -> tuple[float, float, float, float]:
    """A frame is a message that the broker receives or sends. Its ceiling is frames for each second of its own CPU."""
    each = max(_TOKENS_IN_ALL // streams, 200)
    steps = _steps(client)
    cpu = sum(broker.cpu_times()[:2])
    start = time.perf_counter()
    ids = [client.submit([1], max_tokens=each, prefix_cache=False) for _ in range(streams - 1)]
    client.generate([1], max_tokens=each, prefix_cache=False)
    while not all(client.result(id).finished for id in ids):
        time.sleep(0.001)
    seconds = time.perf_counter() - start
    cpu = sum(broker.cpu_times()[:2]) - cpu
    tokens = each * streams
    frames = 2 * (_steps(client) - steps) + tokens
    return tokens / seconds, 1e6 * cpu / tokens, frames / seconds, frames / cpu


def _steps(client: Client) -> int:
    return sum(worker["steps"] for worker in client.status()["workers"])


if __name__ == "__main__":
    main()
