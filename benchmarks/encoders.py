"""Embed texts and read a picture, on one worker and on torch in float32, in turn, on an idle Linux machine."""

import argparse
import base64
import io
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.machine import describe_machine, wait_until_idle
from benchmarks.programs import BenchmarkError, failure, note
from benchmarks.prose import paragraphs
from benchmarks.results import spread
from benchmarks.rows import ONE_WORKER
from benchmarks.tables import table
from shardctl import Client, LocalCluster, ShardctlError

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = 256
_TEXT_TOKENS = 100  # with the two special ones
_LEAST_COSINE = 0.9995
_PICTURE_READER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PICTURE_SIDE = 1024  # a square picture becomes 17 tiles
_READY_TIMEOUT_SECONDS = 900


class Comparison(NamedTuple):
    """One task, as both sides do it."""

    title: str
    model: str
    peer: str
    work: Callable[[int], Any]  # for each repeat, as JSON
    compute: Callable[[Client, Any], Any]  # our side; the peer's is in torch_peer.py
    agree: Callable[[Any, Any], bool]  # whether two results are the same


def _texts(repeat: int) -> list[str]:
    """Prose, in words of one token each, so that all texts have the same length and the peer pads none."""
    vocabulary = Tokenizer.from_file(hf_hub_download(_EMBEDDER, "tokenizer.json")).get_vocab()
    words = cycle(word for word in " ".join(paragraphs()).lower().split() if word.isalpha() and word in vocabulary)
    return [" ".join(islice(words, _TEXT_TOKENS - 2)) for _ in range(_TEXTS)]


def _are_close(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """The vectors have a length of 1."""
    return bool(np.multiply(ours, theirs).sum(axis=1).min() >= _LEAST_COSINE)


def _picture(repeat: int) -> dict[str, str]:
    """Another one each time, of which no cache has a tile."""
    colours = np.random.default_rng(repeat).integers(256, size=(16, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((_PICTURE_SIDE, _PICTURE_SIDE)).save(file, "JPEG")
    return {"picture": base64.b64encode(file.getvalue()).decode(), "question": "What is in this picture?"}


def _first_token(client: Client, work: dict[str, str]) -> list[int]:
    picture = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{work['picture']}"}}
    chat = [{"role": "user", "content": [picture, {"type": "text", "text": work["question"]}]}]
    reply = client.generate(chat, max_tokens=1, temperature=0, prefix_cache=False)
    return [len(reply.prompt_ids), *reply.tokens]


_COMPARISONS = {
    "embed": Comparison(
        title=f"{_TEXTS} texts of {_TEXT_TOKENS} tokens",
        model=_EMBEDDER,
        peer="sentence-transformers",
        work=_texts,
        compute=Client.embed,
        agree=_are_close,
    ),
    "picture": Comparison(
        title="One picture, to the first token",
        model=_PICTURE_READER,
        peer="transformers",
        work=_picture,
        compute=_first_token,
        agree=lambda ours, theirs: bool(ours == theirs),
    ),
}


def main() -> None:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the peer would stay behind
    lines = []
    try:
        for part in options.parts:
            lines.append(_measure(part, options.python, options.repeats))
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(f"{describe_machine()}. A time is a median, with the lowest and highest repeat in brackets.\n")
    print(table(["Model", "Work", "shardctl, s", "Peer, s", "Peer", "Times as fast"], lines))


def _measure(part: str, python: Path, repeats: int) -> list[str]:
    """Each side first does the work once untimed."""
    comparison = _COMPARISONS[part]
    cluster = LocalCluster(comparison.model, workers=ONE_WORKER.workers, threads=ONE_WORKER.threads, draft="off")
    ours = []
    theirs = []
    with cluster, Client(cluster.address) as client, _peer(python, part, comparison.model) as ask_peer:
        client.wait_ready(timeout=_READY_TIMEOUT_SECONDS)
        ask_peer(comparison.work(0))
        comparison.compute(client, comparison.work(0))
        for work in map(comparison.work, range(1, repeats + 1)):
            wait_until_idle()
            seconds, their_result = ask_peer(work)
            theirs.append(seconds)
            wait_until_idle()
            start = time.perf_counter()
            our_result = comparison.compute(client, work)
            ours.append(time.perf_counter() - start)
            if not comparison.agree(our_result, their_result):
                raise BenchmarkError(f"The two sides disagree: {our_result!r:.80} against {their_result!r:.80}.")
            note(f"{comparison.title}: {ours[-1]:.2f} s against {theirs[-1]:.2f} s")
    ratio = statistics.median(theirs) / statistics.median(ours)
    model = comparison.model.partition("/")[2]
    return [model, comparison.title, spread(ours, 2), spread(theirs, 2), comparison.peer, f"{ratio:.2f}"]


@contextmanager
def _peer(python: Path, part: str, model: str) -> Iterator[Callable[[Any], Any]]:
    """A function that has torch_peer.py do one piece of work, and returns its seconds and its result."""
    # With -P, the modules in its folder cannot hide those of its libraries.
    command = [str(python), "-P", str(Path(__file__).with_name("torch_peer.py")), part, model, str(ONE_WORKER.threads)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0) as process,
    ):

        def ask(work: Any) -> Any:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(work).encode() + b"\n")
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            raise failure(command, log.read())

        try:
            yield ask
        finally:
            process.kill()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoders", description=__doc__)
    parser.add_argument(
        "--python", type=Path, required=True, metavar="PATH", help="a Python with sentence-transformers and Pillow"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=_COMPARISONS, default=list(_COMPARISONS), help="what to compare (default: both)"
    )
    parser.add_argument("--repeats", type=int, default=5, help="of each timing; a result needs 5 (the default)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


if __name__ == "__main__":
    main()
