"""A bar for each ratio of speeds, in a panel for each model."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.models import TITLES
from benchmarks.programs import BenchmarkError
from benchmarks.results import Results, Speed
from benchmarks.rows import ROWS
from benchmarks.tables import in_order

_AGAINST_PEER = "#4c9bd6"
_AGAINST_OURSELVES = "#f0a35e"
_SPREAD = "#555555"


def draw(results: Results, path: Path) -> None:
    by_model: dict[str, list[Speed]] = {}
    for speed in in_order(results):
        by_model.setdefault(speed.model, []).append(speed)
    if not by_model:
        raise BenchmarkError("There is nothing to plot: the results hold no speeds.")
    bars = max(map(len, by_model.values()))
    figure = Figure(figsize=(1 + 6 * len(by_model), 1.8 + 0.3 * bars), layout="constrained")
    panels = figure.subplots(1, len(by_model), sharex=True, squeeze=False)[0]
    for axes, (model, speeds) in zip(panels, by_model.items(), strict=True):
        _draw_panel(axes, TITLES[model], speeds)
        axes.set_ylim(bars - 0.4, -0.6)  # from the top, with bars of one thickness in every panel
    key = [
        Patch(color=_AGAINST_PEER, label="against llama.cpp"),
        Patch(color=_AGAINST_OURSELVES, label="against one shardctl worker"),
        Line2D([], [], color=_SPREAD, linewidth=1, label="range of the repeats"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.suptitle(results.machine, fontsize="medium")
    figure.savefig(path, dpi=120)


def _draw_panel(axes: Axes, title: str, speeds: list[Speed]) -> None:
    for place, speed in enumerate(speeds):
        ratios = [ours / against for ours, against in zip(speed.ours, speed.against, strict=True)]
        axes.barh(place, speed.ratio, color=_AGAINST_OURSELVES if ROWS[speed.row].baseline else _AGAINST_PEER)
        axes.plot([min(ratios), max(ratios)], [place, place], color=_SPREAD, linewidth=1)
        axes.annotate(f"{speed.ratio:.2f}", (0, place), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(speeds)), [f"{ROWS[speed.row].title}, {speed.dtype}" for speed in speeds])
    axes.axvline(1, color=_SPREAD, linewidth=0.6, linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="Times the baseline's speed")
