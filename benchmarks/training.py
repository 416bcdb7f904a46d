"""Train a LoRA adapter on one worker, on two, and with PEFT on torch, one after another, on an idle Linux machine."""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.machine import describe_machine, wait_until_idle
from benchmarks.memory import peak_bytes
from benchmarks.processes import Processes
from benchmarks.programs import Argument, BenchmarkError, note, run
from benchmarks.prose import paragraphs
from benchmarks.results import spread
from benchmarks.rows import ONE_WORKER, TWO_WORKERS, Layout
from benchmarks.tables import table
from shardctl import ShardctlError
from shardctl.broker.core.training.passes import most_in_flight
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.cli.training.batches import ROOMY_TOKENS
from shardctl.client.admin import AdminClient
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec, training_bytes
from shardctl.shared.protocol.options import ServeOptions

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT = 1024
_RANK = 16
_BATCH_SIZE = 8
_EXAMPLE_TOKENS = 128  # that pass through the model; each has the next as its target
_LOSS_TOLERANCE = 0.01
_READY_TIMEOUT_SECONDS = 900
_LAYOUTS = {"1 worker of 2 threads": ONE_WORKER, "2 workers of 1 thread": TWO_WORKERS}
# Which is faster depends on whether the processor multiplies bfloat16.
_PEER_DTYPES = ("float32", "bfloat16")


class Run(NamedTuple):
    """What the steps of one side came to."""

    speeds: list[float]  # in tokens/s, of each step but the first, which warms up
    first_loss: float  # before any update, so the same on both sides


def main() -> None:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the cluster would stay behind
    steps = options.repeats + 1
    ours = {}
    memory_lines = []
    try:
        with tempfile.TemporaryDirectory() as name:
            texts, ids = _write_batch(Path(name))
            theirs = {dtype: _train_with_peft(options.python, ids, dtype, steps) for dtype in _PEER_DTYPES}
            for title, layout in _LAYOUTS.items():
                ours[title], peaks = _train_on_cluster(layout, texts, steps)
                memory_lines += [[title, *peak] for peak in peaks]
        losses = [each.first_loss for each in (*ours.values(), *theirs.values())]
        if max(losses) > min(losses) * (1 + _LOSS_TOLERANCE):
            raise BenchmarkError(f"The sides disagree on the first loss: {losses}.")
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(f"{describe_machine()}. A speed is a median, with the lowest and highest step in brackets.")
    print(f"{_MODEL}, rank {_RANK} on all matrices, {_BATCH_SIZE} examples of {_EXAMPLE_TOKENS} tokens in a step.\n")
    print(_speed_table(ours, theirs), end="\n\n")
    print(table(["Cluster", "Layers", "Peak over an idle worker, MB", "Planned, MB"], memory_lines))


def _speed_table(ours: dict[str, Run], theirs: dict[str, Run]) -> str:
    lines = []
    for title, own in ours.items():
        for dtype, peer in theirs.items():
            ratio = statistics.median(own.speeds) / statistics.median(peer.speeds)
            lines.append([title, spread(own.speeds, 0), dtype, spread(peer.speeds, 0), f"{ratio:.2f}"])
    return table(["Cluster", "shardctl, tokens/s", "PEFT's dtype", "PEFT, tokens/s", "Times as fast"], lines)


def _write_batch(folder: Path) -> tuple[Path, Path]:
    """One batch, as texts and as token ids. Each word is one token, so that the peer pads none."""
    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    spaced = (f" {word}" for word in " ".join(paragraphs()).split() if word.isalpha())
    words = cycle(word for word in spaced if len(tokenizer.encode(word).ids) == 1)
    batch = ["".join(islice(words, _EXAMPLE_TOKENS + 1)) for _ in range(_BATCH_SIZE)]
    texts, ids = folder / "texts.jsonl", folder / "ids.json"
    texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in batch))
    ids.write_text(json.dumps([tokenizer.encode(text).ids for text in batch]))
    return texts, ids


def _train_with_peft(python: Path, ids: Path, dtype: str, steps: int) -> Run:
    # With -P, the modules in its folder cannot hide those of its libraries.
    peer = Path(__file__).with_name("peft_peer.py")
    return _train(f"PEFT in {dtype}", python, "-P", peer, ids, _MODEL, dtype, ONE_WORKER.threads, _RANK, steps)


def _train_on_cluster(layout: Layout, texts: Path, steps: int) -> tuple[Run, list[list[str]]]:
    """With a line on each worker's memory."""
    with Processes() as cluster, AdminClient(cluster.address) as client:
        cluster.broker()
        pids = {name: cluster.worker(name, layout.threads).pid for name in "ab"[: layout.workers]}
        _wait_for_workers(client, layout.workers)
        idle = {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
        client.load(_MODEL, context=_CONTEXT, stages=layout.workers, draft="off", wait=False)
        client.wait_ready(timeout=_READY_TIMEOUT_SECONDS)
        wait_until_idle()
        result = _train(
            f"shardctl on {layout.workers}",
            *(sys.executable, "-m", "shardctl", "train", texts, "--broker", cluster.address, "--json"),
            *("--output", texts.with_name("adapter"), "--overwrite", "--checkpoint-every", steps),
            *("--rank", _RANK, "--batch-size", _BATCH_SIZE, "--steps", steps),
        )
        lines = []
        for shard in client.status()["models"][0]["shards"]:
            start, end = shard["layers"]
            peak = peak_bytes(pids[shard["worker"]]) - idle[shard["worker"]]
            lines.append([f"{start}-{end - 1}", f"{peak / 1e6:.0f}", f"{_planned_bytes(start, end, layout) / 1e6:.0f}"])
    return result, lines


def _wait_for_workers(client: AdminClient, count: int) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
    while len(client.status()["workers"]) < count:
        if time.monotonic() > deadline:
            raise BenchmarkError("The workers did not join.")
        time.sleep(0.2)


def _planned_bytes(start: int, end: int, layout: Layout) -> int:
    spec = ShardSpec(CheckpointResolver().describe(ServeOptions(_MODEL, context=_CONTEXT)), start, end)
    training = TrainingSpec(_RANK, 2 * _RANK, ROOMY_TOKENS)
    return spec.memory_bytes + training_bytes(spec, training, most_in_flight(layout.workers))


def _train(title: str, *command: Argument) -> Run:
    """Run a program that prints a line of JSON for each step."""
    steps: list[dict[str, Any]] = [json.loads(line) for line in run(*command).splitlines() if line.startswith("{")]
    if {step["tokens"] for step in steps} != {_BATCH_SIZE * _EXAMPLE_TOKENS}:
        raise BenchmarkError(f"{title} did not train on the whole batch: {steps[:1]}.")
    result = Run([step["tokens"] / step["seconds"] for step in steps[1:]], steps[0]["loss"])
    note(f"{title}: {spread(result.speeds, 0)} tokens/s, loss {result.first_loss:.4f} to {steps[-1]['loss']:.4f}")
    return result


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--python", type=Path, required=True, metavar="PATH", help="a Python with torch and PEFT")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps; a result needs 5 (the default)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


if __name__ == "__main__":
    main()
