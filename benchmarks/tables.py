"""Results as Markdown."""

import statistics

from benchmarks.models import GGUF_TYPES, TITLES
from benchmarks.results import Check, Results, Speed, spread
from benchmarks.rows import ROWS, Decode


def markdown(results: Results) -> str:
    sections = [f"{results.machine}. Each figure is a median, with the lowest and highest repeat in brackets."]
    if results.speeds:
        heads = [
            "Row",
            "Model",
            "Weights",
            "Ours, tokens/s",
            "Other side",
            "Which is",
            "Ratio",
            "Target",
            "",
            "Repeats",
        ]
        sections.append(_table(heads, [_speed_cells(speed) for speed in in_order(results)]))
    if results.bandwidths:
        sections += _bandwidth_sections(results)
    if results.checks:
        checks = sorted(results.checks.values(), key=lambda check: check.title)
        sections.append(
            _table(["Check", "Model", "Weights", "Ours", "At most", "", "Detail"], list(map(_check_cells, checks)))
        )
    return "\n\n".join(sections)


def in_order(results: Results) -> list[Speed]:
    def place(speed: Speed) -> tuple[int, str, int]:
        return list(TITLES).index(speed.model), speed.row, list(GGUF_TYPES).index(speed.dtype)

    return sorted(results.speeds.values(), key=place)


def _speed_cells(speed: Speed) -> list[str]:
    row = ROWS[speed.row]
    target = row.targets[speed.dtype]
    return [
        f"{speed.row}. {row.title}",
        TITLES[speed.model],
        speed.dtype,
        spread(speed.ours, 1),
        spread(speed.against, 1),
        speed.against_name,
        f"{speed.ratio:.2f}",
        f"{target:g}",
        _verdict(speed.ratio >= target),
        str(len(speed.ours)),
    ]


def _bandwidth_sections(results: Results) -> list[str]:
    """The stages of a pipeline take turns, so one stream has the bandwidth of one worker's threads."""
    measured = [
        f"{spread([speed / 1e9 for speed in bandwidth.bytes_per_second], 1)} with {threads}"
        for threads, bandwidth in sorted(results.bandwidths.items())
    ]
    lines = []
    for speed in in_order(results):
        row = ROWS[speed.row]
        if row.workload == Decode() and not row.baseline and row.layout.threads in results.bandwidths:
            used = statistics.median(speed.ours) * speed.streamed_bytes
            available = statistics.median(results.bandwidths[row.layout.threads].bytes_per_second)
            lines.append(
                [
                    f"{speed.row}. {row.title}",
                    TITLES[speed.model],
                    speed.dtype,
                    f"{used / 1e9:.1f}",
                    f"{used / available:.0%}",
                ]
            )
    sections = [f"Memory bandwidth in GB/s, by number of threads: {', '.join(measured)}."]
    if lines:
        sections.append(_table(["Row", "Model", "Weights", "Weights read, GB/s", "Share of bandwidth"], lines))
    return sections


def _check_cells(check: Check) -> list[str]:
    decimals = {"times": 3, "s": 1, "MB": 0}[check.unit]
    ours, limit = f"{spread(check.values, decimals)} {check.unit}", f"{check.limit:.{decimals}f} {check.unit}"
    return [check.title, TITLES[check.model], check.dtype, ours, limit, _verdict(check.met), check.detail]


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _table(heads: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *lines])
