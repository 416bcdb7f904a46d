"""The speed of answers with drafts, over that of the same cluster without them. Both must give the same tokens."""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.delay import delayed
from benchmarks.machine import describe_machine, wait_until_idle
from benchmarks.models import PUBLISHED, Models
from benchmarks.processes import Processes
from benchmarks.programs import BenchmarkError, note, run
from benchmarks.results import spread
from benchmarks.speculation_prompts import prompts
from benchmarks.tables import table
from shardctl import Client, ShardctlError
from shardctl.shared.paths import cache_folder

_TEMPERATURE = 0.7
_BUSY_STREAMS = 16
_BUSY_REPEATS = 3
# By name: the number of workers, and the seconds added in each direction between them and the broker.
_LAYOUTS = {"1": (1, 0.0), "2": (2, 0.0), "2-far": (2, 0.01)}
# By proposer: what it is served with, and the kinds of prompt.
_PROPOSERS = {"model": (PUBLISHED["135m"], ("chat", "code", "busy")), "look-up": ("auto", ("editing", "chat", "busy"))}
_PEER_DEPTHS = (3, 7)


class Answer(NamedTuple):
    """One stream as the client saw it."""

    tokens: list[int]
    times: list[float]


def main() -> None:
    options = _parse_arguments()
    lines = []
    try:
        for layout in options.layouts:
            for proposer in options.proposers:
                for line in _measure(layout, proposer, options):
                    lines.append([proposer, layout, *line])
                    note("  ".join(lines[-1]))
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
    print(f"{describe_machine()}. Medians over the prompts, with the lowest and highest in brackets.\n")
    heads = ["Proposer", "Workers", "Prompts", "With drafts, tokens/s", "Without, tokens/s", "Ratio", "Drafts right"]
    print(table([*heads, "llama.cpp with drafts, tokens/s"], lines))


def _measure(layout: str, proposer: str, options: argparse.Namespace) -> Iterator[list[str]]:
    workers, delay = _LAYOUTS[layout]
    draft, kinds = _PROPOSERS[proposer]
    with _serve(workers, delay, draft) as client:
        for kind in kinds:
            if kind in options.kinds and not (kind == "busy" and delay):
                has_peer = options.llama_cpp and workers == 1 and proposer == "model" and kind != "busy"
                yield [kind, *_compare(client, kind, options.tokens), _peer_speeds(kind, options) if has_peer else ""]


@contextmanager
def _serve(workers: int, delay: float, draft: str) -> Iterator[Client]:
    with Processes() as processes, Client(processes.address) as client:
        model = "--model", PUBLISHED["1.7b"], "--dtype", "q8", "--context", 1024, "--kv-tokens", 2048, "--draft", draft
        processes.broker(*model, "--min-workers", workers, "--stages", workers)
        client.status()
        with delayed(processes.port, delay) if delay else nullcontext(None) as address:
            for number in range(workers):
                processes.worker(str(number), 2 // workers, address)
            client.wait_ready(timeout=900)
            while draft != "auto" and not _has_draft_model(client):
                time.sleep(0.2)
            client.generate([{"role": "user", "content": "Describe a river."}], max_tokens=32, seed=0)
            yield client


def _has_draft_model(client: Client) -> bool:
    shard = client.status()["models"][0]["draft_shard"]
    return bool(shard and shard["state"] == "ready")


def _compare(client: Client, kind: str, tokens: int) -> list[str]:
    if kind == "busy":
        batches = [list(islice(cycle(prompts()["chat"]), _BUSY_STREAMS))] * _BUSY_REPEATS
    else:
        batches = [[prompt] for prompt in prompts()[kind]]
    before = client.status()["totals"]
    fast, slow = [], []
    for number, batch in enumerate(batches):
        plain = _answers(client, batch, number, tokens, speculate=False)
        drafted = _answers(client, batch, number, tokens, speculate=True)
        if [answer.tokens for answer in plain] != [answer.tokens for answer in drafted]:
            raise BenchmarkError(f"Drafts changed the answer to {batch[0]!r}.")
        slow.append(_speed(plain))
        fast.append(_speed(drafted))
    after = client.status()["totals"]
    right, tried = (after[count] - before[count] for count in ("accepted_tokens", "drafted_tokens"))
    ratios = [one / other for one, other in zip(fast, slow, strict=True)]
    return [spread(fast, 1), spread(slow, 1), spread(ratios, 2), f"{right} of {tried}"]


def _answers(client: Client, batch: list[str], number: int, tokens: int, speculate: bool) -> list[Answer]:
    def answer(stream: int) -> Answer:
        events = client.stream(
            [{"role": "user", "content": batch[stream]}],
            max_tokens=tokens,
            temperature=_TEMPERATURE,
            seed=number * len(batch) + stream,
            prefix_cache=len(batch) > 1,  # or most of the time would go into the prompts
            speculate=speculate,
        )
        timed = [(event.token, time.perf_counter()) for event in events if event.token is not None]
        return Answer([token for token, _ in timed], [moment for _, moment in timed])

    wait_until_idle()
    with ThreadPoolExecutor(len(batch)) as pool:
        return list(pool.map(answer, range(len(batch))))


def _speed(answers: list[Answer]) -> float:
    """From the first token of the earliest stream to the last of the latest. First tokens belong to the prompt."""
    times = [moment for answer in answers for moment in answer.times]
    return (len(times) - len(answers)) / (max(times) - min(times))


def _peer_speeds(kind: str, options: argparse.Namespace) -> str:
    """llama.cpp's own speculation with the same pair, at the better of two depths."""
    models = Models(options.work.resolve(), options.llama_cpp.resolve(), options.converter_python)
    command = [models.llama_cpp / "bin" / "llama-speculative-simple", "--spec-type", "draft-simple", "-c", 1024]
    command += ["-m", models.gguf("1.7b", "q8"), "-md", models.gguf("135m", "q8"), "-t", 2, "-td", 2, "-lv", 4]
    command += ["-n", options.tokens, "--temp", str(_TEMPERATURE), "--top-k", 0, "--top-p", 1, "--min-p", 0]

    def speed(depth: int, seed: int, prompt: str) -> float:
        system = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        chat = f"<|im_start|>{system}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        wait_until_idle()
        log = run(*command, "--spec-draft-n-max", depth, "--seed", seed, "-p", chat)
        return float(re.findall(r"decoded .* speed: +([\d.]+)", log)[0])

    speeds = {depth: [speed(depth, *each) for each in enumerate(prompts()[kind])] for depth in _PEER_DEPTHS}
    best = max(speeds, key=lambda depth: statistics.median(speeds[depth]))
    return f"{spread(speeds[best], 1)}, {best} drafts"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    kinds = [*prompts(), "busy"]
    for name, choices in (("--layouts", _LAYOUTS), ("--proposers", _PROPOSERS), ("--kinds", kinds)):
        parser.add_argument(name, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--tokens", type=int, default=96, help="of each answer, at most (default: 96)")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="what build-llama-cpp built, to run it too")
    parser.add_argument("--work", type=Path, default=cache_folder() / "benchmarks", help="for llama.cpp's files")
    parser.add_argument("--converter-python", type=Path, default=sys.executable, help="a Python for its converter")
    return parser.parse_args()


if __name__ == "__main__":
    main()
