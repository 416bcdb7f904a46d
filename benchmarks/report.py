"""Print saved benchmark results as Markdown, and plot them."""

import argparse
import sys
from pathlib import Path

from benchmarks.plot import draw
from benchmarks.programs import BenchmarkError
from benchmarks.results import load_results
from benchmarks.tables import markdown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json in a run's work folder")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png or .svg file to write")
    options = parser.parse_args()
    if options.plot and options.plot.suffix not in (".png", ".svg"):
        parser.error("--plot takes a .png or .svg file")
    try:
        results = load_results(options.results)
        print(markdown(results))
        if options.plot:
            draw(results, options.plot)
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
