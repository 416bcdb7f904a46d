"""Runs many seeds, and shows what led up to the first that fails."""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulator.model import KINDS
from tests.simulator.pair.run import run_pair_seed
from tests.simulator.run import SeedError, run_seed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--bounded-state", action="store_true", help="use models with recurrent and sliding layers")
    parser.add_argument("--draft-model", action="store_true", help="serve a draft model too")
    parser.add_argument("--pair", action="store_true", help="use two brokers, and let the faults strike those")
    parser.add_argument("--kind", choices=KINDS, default="text", help="what the model takes and gives")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--lines", type=int, default=80, help="lines of trace to show; 0 for all")
    arguments = parser.parse_args()

    run = partial(
        run_seed, has_bounded_state=arguments.bounded_state, has_draft_model=arguments.draft_model, kind=arguments.kind
    )
    if arguments.pair:
        run = run_pair_seed
    seeds, started = range(arguments.start, arguments.start + arguments.seeds), time.monotonic()
    if arguments.jobs > 1:
        with ProcessPoolExecutor(arguments.jobs) as pool:
            outcomes = list(pool.map(partial(_attempt, run), seeds, chunksize=25))
    else:
        outcomes = list(map(partial(_attempt, run), seeds))
    failures = {seed: outcome for seed, outcome in zip(seeds, outcomes, strict=True) if isinstance(outcome, str)}
    if failures:
        _explain(run, min(failures), arguments.lines)
        print(*failures.values(), sep="\n")
    else:
        _summarize(sum(outcomes, Counter()))
    print(f"{len(seeds) - len(failures):,} of {len(seeds):,} seeds passed in {time.monotonic() - started:.1f} s")
    return bool(failures)


def _attempt(run, seed):
    try:
        return run(seed)
    except SeedError as error:
        return str(error)


def _explain(run, seed, lines):
    """Before the last lines, only the faults and the logs are shown."""
    trace = []
    try:
        run(seed, trace)
    except SeedError as error:
        earlier, last = trace[:-lines], trace[-lines:]
        print(*(line for line in earlier if " sends " not in line and " broker  " not in line), *last, sep="\n")
        traceback.print_exception(error.__cause__, limit=-3, file=sys.stdout)


def _summarize(counts):
    names = {key: key if isinstance(key, str) else ": ".join(key) for key in counts}
    for key in sorted(counts, key=names.get):
        print(f"{counts[key]:>9,}  {names[key]}")


if __name__ == "__main__":
    sys.exit(main())
