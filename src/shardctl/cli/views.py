"""A cluster's status, drawn for a terminal."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from shardctl.cli.terminal import say, stderr, strip_controls
from shardctl.client.blocking import Client
from shardctl.client.waiting import POLL_SECONDS
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import Failure, ModelNotFoundError

Json = dict[str, Any]

_MAP_WIDTH = 24
_GAUGE_WIDTH = 10
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


class Utilization(NamedTuple):
    """The share of the last moments that a worker spent computing, and what a step took it."""

    busy: float
    step_seconds: float


def status_view(status: Json) -> RenderableType:
    heads, idle = ("name", "state", "engine", "device", "threads", "memory"), _idle(status)
    shown = [
        w | {"memory": _memory(w), "state": "idle" if w["name"] in idle else w["state"]} for w in status["workers"]
    ]
    hint = "\n`shardctl plan MODEL` says why a worker is idle." * bool(idle and status["models"])
    table = plain_table(("worker", *heads[1:]), [[worker[head] for head in heads] for worker in shown])
    return _overview(status, table, _load(status) + hint)


def top_view(status: Json, paces: Mapping[str, Utilization]) -> RenderableType:
    idle = _idle(status)
    workers = plain_table(("worker", "state", "engine", "memory", "busy", "ms/step"), [])
    for worker in status["workers"]:
        name, engine, device = worker["name"], worker["engine"], worker["device"]
        state = "idle" if name in idle else worker["state"]
        pace = paces.get(name)
        busy = pace.busy if pace else 0
        workers.add_row(
            *map(plain_text, (name, state, engine if device == engine else f"{engine} {device}", _memory(worker))),
            _bar(0, round(busy * _GAUGE_WIDTH), _GAUGE_WIDTH, "green").append(f" {busy:4.0%}"),
            f"{pace.step_seconds * 1000:.1f}" if pace else "-",
        )
    failovers = status["totals"]["failovers"]
    return _overview(status, workers, f"{_load(status)}, {failovers} failover{'' if failovers == 1 else 's'}")


def plain_text(value: object, style: str = "") -> Text:
    """Names come from other machines, so they are neither markup nor escape codes."""
    return Text(strip_controls(str(value)), style)


def plain_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*(Column(head, overflow="fold") for head in heads), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain_text, row))
    return table


def shard_map(model: Json) -> RenderableType:
    facts = f"{model['dtype']}, {model['layers']} layers, context {model['context']:,}, " if model["dtype"] else ""
    title = Text.assemble((strip_controls(model["id"]), "bold"), f"  {facts}{model['state']}")
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    starts = sorted({shard["layers"][0] for shard in model["shards"]})
    # A replica or a rank is named only where there is more than one.
    places = [place for place in ("replica", "rank") if any(shard[place] for shard in model["shards"])]
    for shard in sorted(model["shards"], key=lambda shard: (shard["replica"], shard["layers"], shard["rank"])):
        start, end = shard["layers"]
        left = min(start * _MAP_WIDTH // model["layers"], _MAP_WIDTH - 1)
        right = max(end * _MAP_WIDTH // model["layers"], left + 1)
        bar = _bar(left, right, _MAP_WIDTH, _COLOURS[starts.index(start) % len(_COLOURS)])
        detail = _progress(shard["progress"]) if shard["progress"] else format_bytes(shard["weight_bytes"])
        place = (f"{name} {shard[name]}" for name in places)
        rows.add_row(plain_text(shard["worker"]), *place, f"layers {start}-{end - 1}", bar, detail)
    return Group(
        title,
        plain_text(model["problem"]["message"]) if model["problem"] else rows,
        *[plain_text(model["note"], "yellow")] * bool(model["note"]),
    )


def show_loading(client: Client, check: Callable[[], None] = lambda: None, name: str | None = None) -> None:
    """Show a model's progress until it is ready, and then its shard map. By default, a cluster's one model.

    A model that is named is given up as soon as the workers that are present turn out not to hold it.
    """
    told: set[str] = set()
    with Live(console=stderr, transient=True, refresh_per_second=8) as live:
        spinner = Spinner("dots")
        while True:
            check()
            status = client.status()
            model = next((model for model in status["models"] if name in (None, model["id"])), None)
            if model is None:
                raise ModelNotFoundError(f"{name} was unloaded.")
            if model["state"] == "failed" or (name and model["problem"] and status["workers"]):
                raise Failure(**model["problem"]).error()
            if model["state"] == "ready":
                break
            spinner.update(text=plain_text(f"{model['id']}: {model['state']}"))
            live.update(Group(spinner, _loading_rows(model["shards"])))
            if not stderr.is_terminal:  # a log gets a line for each phase
                phases = {f"{s['worker']}: {s['progress']['phase']}" for s in model["shards"] if s["progress"]}
                for phase in sorted(phases - told):
                    say(phase)
                told |= phases
            time.sleep(POLL_SECONDS)
    stderr.print(shard_map(model))


def _overview(status: Json, workers: Table, summary: str) -> RenderableType:
    models = [shard_map(model) for model in status["models"]] or [Text("No model is served.")]
    return Group(*models, "", workers if status["workers"] else Text("No workers have joined."), "", Text(summary))


def _idle(status: Json) -> set[str]:
    placed = {shard["worker"] for model in status["models"] for shard in model["shards"]}
    return {worker["name"] for worker in status["workers"] if worker["state"] == "ready"} - placed


def _load(status: Json) -> str:
    requests = status["requests"]
    return f"{requests['running']} running, {requests['queued']} queued, {status['tokens_per_second']:.1f} tokens/s"


def _memory(worker: Json) -> str:
    return f"{format_bytes(worker['used_bytes'])} of {format_bytes(worker['memory_bytes'])}"


def _bar(left: int, right: int, width: int, colour: str) -> Text:
    filled = ("#" if stderr.options.ascii_only else "█") * (right - left)
    return Text.assemble(("." * left, "dim"), (filled, colour), ("." * (width - right), "dim"))


def _loading_rows(shards: list[Json]) -> Table:
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    for shard in shards:
        progress = shard["progress"]
        done, total = (progress["done"], progress["total"]) if progress else (int(shard["state"] == "ready"), 1)
        bar = ProgressBar(total=total, completed=done, width=_MAP_WIDTH)
        rows.add_row(plain_text(shard["worker"]), bar, _progress(progress) if progress else shard["state"])
    return rows


def _progress(progress: Json) -> str:
    if progress["phase"] == "linking":
        return "linking up with the other ranks"
    if progress["phase"] == "compiling":
        return f"compiling kernels, {progress['done']} of {progress['total']}"
    return f"{progress['phase']} {format_bytes(progress['done'])} of {format_bytes(progress['total'])}"
