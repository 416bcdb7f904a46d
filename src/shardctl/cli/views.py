"""A cluster's status, drawn for a terminal."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from shardctl.cli.terminal import harmless, notes, say
from shardctl.client.blocking import Client
from shardctl.client.waiting import POLL_SECONDS
from shardctl.shared.errors import Failure
from shardctl.shared.units import format_bytes

Json = dict[str, Any]

_MAP_WIDTH = 24
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


def status_view(status: Json) -> RenderableType:
    heads = ("name", "state", "engine", "device", "threads", "memory", "sequences")
    described = [
        w | {"memory": f"{format_bytes(w['used_bytes'])} of {format_bytes(w['memory_bytes'])}"}
        for w in status["workers"]
    ]
    workers = plain_table(("worker", *heads[1:]), [[worker[head] for head in heads] for worker in described])
    requests = status["requests"]
    load = f"{requests['running']} running, {requests['queued']} queued, {status['tokens_per_second']:.1f} tokens/s"
    models = [shard_map(model) for model in status["models"]] or [Text("No model is served.")]
    return Group(*models, "", workers if status["workers"] else Text("No workers have joined."), "", Text(load))


def plain_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*(Column(head, overflow="fold") for head in heads), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_plain, row))
    return table


def shard_map(model: Json) -> RenderableType:
    facts = f"{model['dtype']}, {model['layers']} layers, context {model['context']:,}, " if model["dtype"] else ""
    title = Text.assemble((harmless(model["id"]), "bold"), f"  {facts}{model['state']}")
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    for index, shard in enumerate(model["shards"]):
        start, end = shard["layers"]
        left = min(start * _MAP_WIDTH // model["layers"], _MAP_WIDTH - 1)
        right = max(end * _MAP_WIDTH // model["layers"], left + 1)
        held = ("#" if notes.options.ascii_only else "█") * (right - left)
        bar = Text.assemble(("." * left, "dim"), (held, _COLOURS[index % 6]), ("." * (_MAP_WIDTH - right), "dim"))
        detail = _progress(shard["progress"]) if shard["progress"] else format_bytes(shard["weight_bytes"])
        rows.add_row(_plain(shard["worker"]), f"layers {start}-{end - 1}", bar, detail)
    return Group(title, _plain(model["problem"]["message"]) if model["problem"] else rows)


def show_loading(client: Client, check: Callable[[], None]) -> None:
    """Show the progress of a cluster's one model until it is ready, and then its shard map."""
    told: set[str] = set()
    with Live(console=notes, transient=True, refresh_per_second=8) as live:
        spinner = Spinner("dots")
        while True:
            check()
            (model,) = client.status()["models"]
            if model["state"] == "failed":
                raise Failure(**model["problem"]).error()
            if model["state"] == "ready":
                break
            spinner.update(text=_plain(f"{model['id']}: {model['state']}"))
            live.update(Group(spinner, _loading_rows(model["shards"])))
            if not notes.is_terminal:  # a log gets a line for each phase
                phases = {f"{s['worker']}: {s['progress']['phase']}" for s in model["shards"] if s["progress"]}
                for phase in sorted(phases - told):
                    say(phase)
                told |= phases
            time.sleep(POLL_SECONDS)
    notes.print(shard_map(model))


def _loading_rows(shards: list[Json]) -> Table:
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    for shard in shards:
        progress = shard["progress"]
        done, total = (progress["done"], progress["total"]) if progress else (int(shard["state"] == "ready"), 1)
        bar = ProgressBar(total=total, completed=done, width=_MAP_WIDTH)
        rows.add_row(_plain(shard["worker"]), bar, _progress(progress) if progress else shard["state"])
    return rows


def _progress(progress: Json) -> str:
    if progress["phase"] == "compiling":
        return f"compiling kernels, {progress['done']} of {progress['total']}"
    return f"{progress['phase']} {format_bytes(progress['done'])} of {format_bytes(progress['total'])}"


def _plain(value: object) -> Text:
    """Names come from other machines, so they are neither markup nor escape codes."""
    return Text(harmless(str(value)))
