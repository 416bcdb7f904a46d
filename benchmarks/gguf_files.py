"""Run GGUF files on one worker and on llama.cpp, in turn, on an otherwise idle Linux machine."""

import argparse
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.ours import Served, mapped_weight_bytes, serve
from benchmarks.peer import Peer
from benchmarks.programs import BenchmarkError, note
from benchmarks.quality import gguf_tensor_bytes, our_perplexity, peer_perplexity_and_tokens
from benchmarks.results import spread
from benchmarks.rows import ONE_WORKER, Decode, Prefill, Workload
from benchmarks.speed import take_turns
from benchmarks.tables import table
from shardctl import ShardctlError

_WORKLOADS: dict[str, Workload] = {"decode": Decode(), "prefill": Prefill()}
_PARTS = (*_WORKLOADS, "bytes", "perplexity")
_CONTEXT = 1024


def main() -> None:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a frozen peer would stay behind
    lines = []
    try:
        for file in options.files:
            for line in _measure(Peer(options.llama_cpp / "bin", file, ONE_WORKER), options):
                lines.append([file.name, *line])
                note("  ".join(lines[-1]))
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(f"{describe_machine()}. A speed is a median, with the lowest and highest repeat in brackets.\n")
    print(table(["File", "Measurement", "shardctl", "llama.cpp", "Ratio"], lines))


def _measure(peer: Peer, options: argparse.Namespace) -> Iterator[list[str]]:
    with serve(str(peer.gguf.resolve()), "auto", ONE_WORKER, _CONTEXT, 2 * _CONTEXT) as served:
        for part in options.parts:
            if part == "bytes":
                yield _compare_bytes(served, peer)
            elif part == "perplexity":
                yield _compare_perplexities(served, peer, options.chunks)
            else:
                yield _compare_speeds(served, peer, part, options.flash_attention, options.repeats)


def _compare_speeds(served: Served, peer: Peer, part: str, flash_attention: str | None, repeats: int) -> list[str]:
    workload = _WORKLOADS[part]
    setting = flash_attention or peer.better_flash_attention(workload)
    with peer.measuring(workload, setting, repeats) as measure_peer:
        ours, theirs = take_turns(served.client, workload, measure_peer, repeats)
    ratio = statistics.median(ours) / statistics.median(theirs)
    return [f"{part}, tokens/s", spread(ours, 1), f"{spread(theirs, 1)}, -fa {setting}", f"{ratio:.2f}"]


def _compare_bytes(served: Served, peer: Peer) -> list[str]:
    ours = mapped_weight_bytes(served.cluster.worker_pids[0])
    theirs = gguf_tensor_bytes(peer.programs, peer.gguf)
    return ["weights, MB", f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", f"{ours / theirs:.3f}"]


def _compare_perplexities(served: Served, peer: Peer, chunks: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        theirs, tokens = peer_perplexity_and_tokens(peer.programs, peer.gguf, Path(folder), chunks)
    ours = our_perplexity(served.client, tokens)
    return ["perplexity", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.4f}"]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_files", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR", help="what build-llama-cpp built")
    parser.add_argument(
        "--parts", nargs="+", choices=_PARTS, default=list(_WORKLOADS), help="what to compare (default: both speeds)"
    )
    parser.add_argument("--repeats", type=int, default=5, help="of each timing; a result needs 5 (the default)")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, for perplexity (default: 8)")
    parser.add_argument(
        "--flash-attention", choices=("on", "off"), help="llama.cpp's setting (default: the faster in a trial)"
    )
    options = parser.parse_args()
    if min(options.repeats, options.chunks) < 1:
        parser.error("--repeats and --chunks must be at least 1")
    if not (options.llama_cpp / "bin" / "llama-bench").is_file():
        parser.error(f"{options.llama_cpp} has no bin/llama-bench. Run benchmarks/build-llama-cpp DIR first")
    return options


if __name__ == "__main__":
    main()
