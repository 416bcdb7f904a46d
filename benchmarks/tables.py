"""Results as Markdown."""

from collections.abc import Iterable

from benchmarks.models import GGUF_TYPES, TITLES
from benchmarks.results import Bandwidth, Measurement, Results, Speed, spread
from benchmarks.rows import ROWS

_DECIMALS = {"times": 3, "s": 1, "MB": 0}  # by unit


def markdown(results: Results) -> str:
    sections = [f"{results.machine}. Each figure is a median, with the lowest and highest repeat in brackets."]
    if results.speeds:
        heads = ["Workload", "Model", "Weights", "shardctl, tokens/s", "Baseline, tokens/s", "Baseline", "Ratio"]
        sections.append(table([*heads, "Repeats"], map(_speed_cells, in_order(results))))
    if results.bandwidth_use:
        sections.append(bandwidth_table(results.bandwidth_use.values()))
    if results.checks:
        measurements = sorted(results.checks.values(), key=lambda measurement: measurement.title)
        heads = ["Measurement", "Model", "Weights", "Result", "Detail"]
        sections.append(table(heads, map(_measurement_cells, measurements)))
    return "\n\n".join(sections)


def bandwidth_table(figures: Iterable[Bandwidth]) -> str:
    heads = ["Model", "Weights", "Decode, tokens/s", "Weights read, GB/s", "Ceiling, GB/s", "Share of the ceiling, %"]
    return table(heads, map(_bandwidth_cells, figures))


def in_order(results: Results) -> list[Speed]:
    def place(speed: Speed) -> tuple[int, str, int]:
        return list(TITLES).index(speed.model), speed.row, list(GGUF_TYPES).index(speed.dtype)

    return sorted(results.speeds.values(), key=place)


def _speed_cells(speed: Speed) -> list[str]:
    return [
        ROWS[speed.row].title,
        TITLES[speed.model],
        speed.dtype,
        spread(speed.ours, 1),
        spread(speed.against, 1),
        speed.against_name,
        f"{speed.ratio:.2f}",
        str(len(speed.ours)),
    ]


def _bandwidth_cells(figure: Bandwidth) -> list[str]:
    used = [speed * figure.streamed_bytes for speed in figure.tokens_per_second]
    return [
        figure.title,
        figure.dtype,
        spread(figure.tokens_per_second, 1),
        spread([each / 1e9 for each in used], 1),
        spread([ceiling / 1e9 for ceiling in figure.ceilings], 1),
        spread([100 * each / ceiling for each, ceiling in zip(used, figure.ceilings, strict=True)], 0),
    ]


def _measurement_cells(measurement: Measurement) -> list[str]:
    result = f"{spread(measurement.values, _DECIMALS[measurement.unit])} {measurement.unit}"
    return [measurement.title, TITLES[measurement.model], measurement.dtype, result, measurement.detail]


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *lines])
