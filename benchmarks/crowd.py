"""A thousand workers: how long the planner takes over them, and what their arrival does to a running stream.

Run as `python -m benchmarks.crowd`.
"""

import dataclasses
import itertools
import random
import statistics
import time
from typing import get_args

import psutil

from benchmarks.processes import Processes
from benchmarks.results import spread
from shardctl import Client
from shardctl.broker.core.planning.plan import Machine, Placement
from shardctl.broker.core.planning.planner import place
from shardctl.local import DEFAULT_MODEL
from shardctl.shared.models.families import read_architecture
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import Objective, ServeOptions
from shardctl.shared.protocol.speeds import Speeds

_WORKERS = 1000
_REPEATS = 5
_LLAMA_3 = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 8192}
_SHAPES = {
    "Llama-3-8B": read_architecture(
        _LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 14336}
    ),
    "Llama-3-70B": read_architecture(
        _LLAMA_3 | {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
    ),
}
# Long enough for all to start, join and report their shards.
_WATCHED_SECONDS = 15


def main() -> None:
    print("| Shape, in q4 | Optimised for | Replicas | Planning, s | Again once loaded, s |\n|---|---|---|---|---|")
    for (name, shape), objective in itertools.product(_SHAPES.items(), get_args(Objective)):
        model = Model(Source(name, ""), shape, "q4", 8192, 16_384)
        options = ServeOptions(name, optimize=objective)
        replicas, *seconds = zip(*(_plan(model, options, seed) for seed in range(_REPEATS)), strict=True)
        times = " | ".join(spread(each, 2) for each in seconds)
        print(f"| {name} | {objective} | {statistics.median(replicas)} | {times} |", flush=True)
    titles = ("Longest pause before, ms", "While they join, ms", "Shards ready", "Broker's share of a core at rest, %")
    for title, values in zip(titles, zip(*(_join() for _ in range(_REPEATS)), strict=True), strict=True):
        print(f"{title}: {spread(values, 0)}")


def _plan(model: Model, options: ServeOptions, seed: int) -> tuple[int, float, float]:
    rng = random.Random(seed)

    def speeds() -> Speeds:
        return Speeds(rng.uniform(1e10, 4e11), rng.uniform(5e10, 5e12), rng.uniform(1e-4, 5e-3))

    machines = [Machine(str(number), rng.choice([4, 8, 16, 32]) * 10**9, speeds()) for number in range(_WORKERS)]

    def timed(machines: list[Machine]) -> tuple[Placement, float]:
        start = time.perf_counter()
        return place(model, machines, options), time.perf_counter() - start

    placement, at_first = timed(machines)
    held = {stage.group[0].name: stage.specs(model)[0] for replica in placement for stage in replica}
    _, again = timed([dataclasses.replace(machine, held=held.get(machine.name)) for machine in machines])
    return len(placement), at_first, again


def _join() -> tuple[float, float, float, float]:
    """One stream runs on a worker that does no arithmetic, so any pause is the broker's."""
    with Processes() as processes, Client(processes.address) as client:
        options = ("--model", DEFAULT_MODEL, "--replicas", _WORKERS, "--draft", "off", "--log-level", "off")
        broker = psutil.Process(processes.broker(*options).pid)
        processes.python("benchmarks.hollow_worker", processes.address, "first")
        client.wait_ready(timeout=300)
        before = _longest_pause(client)
        processes.python("benchmarks.extras", processes.address, _WORKERS - 1)
        during = _longest_pause(client)
        states = [shard["state"] for shard in client.status()["models"][0]["shards"]]
        broker.cpu_percent()
        time.sleep(_WATCHED_SECONDS)
        return 1e3 * before, 1e3 * during, states.count("ready"), broker.cpu_percent()


def _longest_pause(client: Client) -> float:
    times = [time.perf_counter()]
    while times[-1] - times[0] < _WATCHED_SECONDS:
        times += (time.perf_counter() for _ in client.stream([1], max_tokens=500, prefix_cache=False, timeout=30))
    return max(later - earlier for earlier, later in itertools.pairwise(times))


if __name__ == "__main__":
    main()
