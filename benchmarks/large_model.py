"""A random checkpoint of Llama-3-8B's shape in MLX 4-bit, on three workers of 3 GB: does each stay within that?

Run as `python -m benchmarks.large_model [--engine cpu] [--work DIR]`. It needs 10 GB of disk.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.memory import peak_bytes
from benchmarks.models import tokenizer_donor
from benchmarks.ours import tokens_per_second
from benchmarks.programs import made
from benchmarks.random_checkpoint import LLAMA_3_8B_4BIT, write_random_checkpoint
from benchmarks.rows import Decode, Prefill
from shardctl import Client, LocalCluster
from shardctl.shared.paths import cache_folder

_MEMORY = 3 * 10**9


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--engine", default="cpu")
    parser.add_argument("--work", type=Path, default=cache_folder() / "benchmarks")
    options = parser.parse_args()
    folder = made(
        options.work / "8b-4bit", lambda path: write_random_checkpoint(path, LLAMA_3_8B_4BIT, tokenizer_donor())
    )
    home = options.work / "large-model-home"  # emptied, so that the peak includes converting
    shutil.rmtree(home, ignore_errors=True)
    os.environ["SHARDCTL_HOME"] = str(home)

    started = time.monotonic()
    cluster = LocalCluster(folder, workers=3, engine=options.engine, memory=_MEMORY, draft="off")
    with cluster, Client(cluster.address) as client:
        client.wait_ready()
        print(f"Ready after {time.monotonic() - started:.0f} s.")
        for name, workload in (("Prefill", Prefill()), ("Decode", Decode())):
            print(f"{name}: {tokens_per_second(client, workload):.1f} tokens/s")
        (model,) = client.status()["models"]
        peaks = list(map(peak_bytes, cluster.worker_pids))
    print(f"{model['dtype']}, context {model['context']}")
    print("| Layers | Weights, GB | KV pool, GB | Peak, GB |\n|---|---|---|---|")
    for shard in model["shards"]:
        start, end = shard["layers"]
        peak = peaks[int(shard["worker"].removeprefix("worker-")) - 1]
        sizes = " | ".join(f"{size / 1e9:.2f}" for size in (shard["weight_bytes"], shard["kv_bytes"], peak))
        print(f"| {start}-{end - 1} | {sizes} |")
    if max(peaks) > _MEMORY:
        sys.exit("A worker took more memory than it was given.")


if __name__ == "__main__":
    main()
