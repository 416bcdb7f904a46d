"""Measure shardctl beside llama.cpp, on an otherwise idle Linux machine.

Figures go to results.json in the work folder as they come, so a run can be done in parts.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from benchmarks.bandwidth import measure_bandwidth
from benchmarks.machine import describe_machine
from benchmarks.memory import measure_memory
from benchmarks.models import GGUF_TYPES, TITLES, Models
from benchmarks.programs import BenchmarkError, note
from benchmarks.quality import measure_bytes, measure_perplexity
from benchmarks.results import Bandwidth, Measurement, Results, Speed, load_results
from benchmarks.rows import ROWS
from benchmarks.second_turn import measure_second_turn
from benchmarks.speed import SpeedRows
from benchmarks.startup import measure_startup
from benchmarks.tables import markdown
from shardctl import ShardctlError
from shardctl.shared.paths import cache_folder

PARTS = (*ROWS, "bandwidth", "memory", "bytes", "perplexity", "turn", "startup")
# Perplexity and conversation mean nothing with random weights, and this is the model that `shardctl run` defaults to.
_REAL_MODEL = "360m"


def main() -> None:
    options = _parse_arguments()
    models = Models(options.work.resolve(), options.llama_cpp.resolve(), options.converter_python)
    path = models.work / "results.json"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a frozen peer would stay behind
    start = time.monotonic()
    try:
        models.work.mkdir(parents=True, exist_ok=True)
        results = load_results(path) if path.exists() else Results()
        results.machine = describe_machine()
        for figure in _measure(models, options):
            results.add(figure)
            results.save(path)
            note(f"{time.monotonic() - start:5.0f} s  {figure}")
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The figures so far are in {path}.")
    print(markdown(results))
    note(f"Saved in {path}. To plot: python -m benchmarks.report {path} --plot speed.svg")


def _measure(models: Models, options: argparse.Namespace) -> Iterator[Speed | Measurement | Bandwidth]:
    parts = options.rows
    dtypes = options.dtypes
    repeats = options.repeats
    # A home of its own can be emptied for the memory check, whose conversions the later parts then reuse.
    home = models.work / "shardctl-home"
    os.environ["SHARDCTL_HOME"] = str(home)
    if "memory" in parts:
        shutil.rmtree(home, ignore_errors=True)
    for model in options.models:
        sizes = [] if model == "moe" else parts  # it is there for its speeds alone
        if "memory" in sizes:
            yield from measure_memory(models, model, dtypes)
        speed_rows = SpeedRows(models, model, repeats)
        for dtype in dtypes:
            yield from speed_rows.measure([row for row in ROWS if row in parts], dtype)
            if "bandwidth" in sizes:
                yield measure_bandwidth(TITLES[model], models.location(model), dtype, repeats)
        if "bytes" in sizes:
            yield from measure_bytes(models, model, dtypes)
    if _REAL_MODEL in options.models:
        if "perplexity" in parts:
            yield from measure_perplexity(models, _REAL_MODEL, dtypes)
        if "turn" in parts:
            yield from measure_second_turn(models, _REAL_MODEL, repeats)
        if "startup" in parts:
            yield from measure_startup(models, _REAL_MODEL, repeats)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR", help="what build-llama-cpp built")
    parser.add_argument(
        "--work",
        type=Path,
        default=cache_folder() / "benchmarks",
        metavar="DIR",
        help="for the results and up to 20 GB of models (default: %(default)s)",
    )
    parser.add_argument(
        "--converter-python",
        type=Path,
        default=sys.executable,
        metavar="PATH",
        help="a Python with torch, transformers, sentencepiece and protobuf, for llama.cpp's converter",
    )
    for name, choices in (("--rows", PARTS), ("--models", TITLES), ("--dtypes", GGUF_TYPES)):
        parser.add_argument(name, type=_some_of(choices), default=list(choices), help=f"some of {','.join(choices)}")
    parser.add_argument("--repeats", type=int, default=5, help="of each timing; a result needs 5 (the default)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not (options.llama_cpp / "bin" / "llama-bench").is_file():
        parser.error(f"{options.llama_cpp} has no bin/llama-bench. Run benchmarks/build-llama-cpp DIR first")
    return options


def _some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(names))

    return parse


if __name__ == "__main__":
    main()
