"""Decode speed of one `mlx` worker, at the client, against mlx-lm's own on the same model and device.

Run as `python -m benchmarks.mlx_speed`.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterable

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from benchmarks.machine import wait_until_idle
from benchmarks.programs import BenchmarkError
from benchmarks.results import spread
from shardctl import Client, LocalCluster
from shardctl.shared.checkpoint.sources import load_manifest, open_repository, pin

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = [504, 3575, 282, 4649]
_REPEATS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--tokens", type=int, default=32, help="how many are timed in each repeat")
    options = parser.parse_args()
    speeds = _measure(options.model, options.tokens)
    print("| Decoder | Tokens/s, median (least-most) |\n|---|---|")
    for name, values in speeds.items():
        print(f"| {name} | {spread(values, 2)} |")
    ratio = statistics.median(speeds["shardctl"]) / statistics.median(speeds["mlx-lm"])
    print(f"\nRatio {ratio:.2f} on {mx.default_device().type.name}.")


def _measure(location: str, tokens: int) -> dict[str, list[float]]:
    """The two take turns, so that whatever else slows the machine slows both."""
    repository = open_repository(pin(location))
    weights = [
        repository.fetch(file) for file in {info.file for info in load_manifest(repository.source).tensors.values()}
    ]
    repository.fetch("config.json")
    model, _ = load_model(weights[0].parent)
    with LocalCluster(location, workers=1, engine="mlx", draft="off") as cluster, Client(cluster.address) as client:
        client.wait_ready(timeout=900)

        def theirs(count: int) -> Iterable[object]:
            return generate_step(mx.array(_PROMPT), model, max_tokens=count)

        def ours(count: int) -> Iterable[object]:
            events = client.stream(_PROMPT, max_tokens=count, temperature=0, ignore_eos=True, prefix_cache=False)
            return (event for event in events if event.token is not None)

        decoders = {"mlx-lm": theirs, "shardctl": ours}
        speeds: dict[str, list[float]] = {name: [] for name in decoders}
        for decode in decoders.values():
            _speed(decode(3), 1)
        for _, (name, decode) in itertools.product(range(_REPEATS), decoders.items()):
            wait_until_idle()
            speeds[name].append(_speed(decode(tokens + 2), tokens))
    return speeds


def _speed(tokens: Iterable[object], timed: int) -> float:
    """The first token belongs to the prompt. The last comes early from mlx-lm, which otherwise works a token ahead."""
    times = [time.perf_counter() for _ in tokens]
    if len(times) != timed + 2:
        raise BenchmarkError(f"{timed + 2} tokens were asked for, and {len(times)} came.")
    return timed / (times[timed] - times[0])


if __name__ == "__main__":
    main()
