"""How much of the machine's memory bandwidth one worker's decode uses. It needs no llama.cpp.

Run as `python -m benchmarks.bandwidth`.
"""

import argparse
import itertools
from contextlib import closing

from benchmarks.machine import describe_machine, wait_until_idle
from benchmarks.memory_reader import MemoryReader
from benchmarks.models import GGUF_TYPES, SMOL, TITLES, streamed_bytes
from benchmarks.ours import serve, tokens_per_second
from benchmarks.results import Bandwidth
from benchmarks.rows import ONE_WORKER, Decode
from benchmarks.tables import bandwidth_table
from shardctl.shared.models.dtypes import Dtype


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bandwidth", description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a folder or a model on the Hub (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=7, help="of each timing (default: %(default)s)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    title = TITLES["360m"] if options.model == SMOL else options.model
    figures = [measure_bandwidth(title, options.model, dtype, options.repeats) for dtype in GGUF_TYPES]
    print(f"{describe_machine()}. Each figure is a median, with the lowest and highest repeat in brackets.\n")
    print(bandwidth_table(figures))


def measure_bandwidth(title: str, location: str, dtype: Dtype, repeats: int) -> Bandwidth:
    """Bandwidth drifts on a shared machine, so each decode is set against the better of the readings around it."""
    size = streamed_bytes(location, dtype)
    speeds = []
    with serve(location, dtype, ONE_WORKER) as served, closing(MemoryReader(size, ONE_WORKER.threads)) as reader:
        wait_until_idle()
        readings = [reader.bytes_per_second()]
        for _ in range(repeats):
            speeds.append(tokens_per_second(served.client, Decode()))
            wait_until_idle()
            readings.append(reader.bytes_per_second())
    ceilings = [max(pair) for pair in itertools.pairwise(readings)]
    return Bandwidth(title=title, dtype=dtype, streamed_bytes=size, tokens_per_second=speeds, ceilings=ceilings)


if __name__ == "__main__":
    main()
