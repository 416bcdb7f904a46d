"""A cluster's status, drawn for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardctl.cli.terminal import plain_table, plain_text, stderr, strip_controls
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.protocol.status import RequestStatus

Json = dict[str, Any]

MAP_WIDTH = 24
_BUSY_BAR_WIDTH = 10
_REQUESTS_SHOWN = 10
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


class Utilization(NamedTuple):
    """How hard a worker has been working over the last few seconds."""

    busy: float  # the share of the time that it spent computing
    step_seconds: float  # the mean time of a step


def status_view(status: Json, requests: Sequence[RequestStatus] = ()) -> RenderableType:
    idle = _idle_workers(status)
    rows = []
    for worker in status["workers"]:
        name = worker["name"]
        state = "idle" if name in idle else worker["state"]
        rows.append((name, state, worker["engine"], worker["device"], worker["threads"], _describe_memory(worker)))
    summary = _describe_load(status)
    if idle and any(model["state"] != "idle" for model in status["models"]):
        summary += "\n`shardctl plan MODEL` says why a worker is idle."
    workers = plain_table(("worker", "state", "engine", "device", "threads", "memory"), rows)
    return _overview(status, workers, summary, requests)


def top_view(
    status: Json, utilization: Mapping[str, Utilization], requests: Sequence[RequestStatus] = ()
) -> RenderableType:
    idle = _idle_workers(status)
    table = plain_table(("worker", "state", "engine", "memory", "busy", "ms/step"), [])
    for worker in status["workers"]:
        name = worker["name"]
        engine = worker["engine"]
        if worker["device"] != engine:
            engine += f" {worker['device']}"
        measured = utilization.get(name)
        busy = measured.busy if measured else 0
        table.add_row(
            plain_text(name),
            plain_text("idle" if name in idle else worker["state"]),
            plain_text(engine),
            plain_text(_describe_memory(worker)),
            _bar(0, round(busy * _BUSY_BAR_WIDTH), _BUSY_BAR_WIDTH, "green").append(f" {busy:4.0%}"),
            f"{measured.step_seconds * 1000:.1f}" if measured else "-",
        )
    failovers = status["totals"]["failovers"]
    noun = "failover" if failovers == 1 else "failovers"
    return _overview(status, table, f"{_describe_load(status)}, {failovers} {noun}", requests)


def shard_map(model: Json) -> RenderableType:
    """Draw a model's title, and under it its problem or else a row for each shard."""
    details = f"{model['dtype']}, {model['layers']} layers, context {model['context']:,}, " if model["dtype"] else ""
    parts: list[RenderableType] = [
        Text.assemble(
            (strip_controls(model["id"]), "bold"), f"  {_describe_task(model)}{details}{_describe_state(model)}"
        ),
    ]
    if origin := _describe_origin(model):
        parts.append(plain_text(f"  {origin}"))
    if names := _further_names(model):
        parts.append(plain_text(f"  also called {', '.join(names)}"))
    if model["problem"]:
        parts.append(plain_text(model["problem"]["message"]))
    elif model["shards"]:
        parts.append(_shard_rows(model))
    if draft := model["draft_shard"]:
        parts.append(plain_text(f"  {draft['worker']}  drafts with {model['draft']}  {_describe_shard(draft)}"))
    if model["training"] and model["training"]["is_running"]:
        parts.append(plain_text(f"  {_describe_training(model['training']['progress'])}"))
    if model["note"]:
        parts.append(plain_text(model["note"], "yellow"))
    return Group(*parts)


def _describe_state(model: Json) -> str:
    state: str = model["state"]
    if model["is_replacing"]:
        return f"{state} to replace the earlier model"
    if not model["on_demand"]:
        return state
    if state == "ready" and model["expires_in"] is not None:
        return f"on demand, ready for another {_describe_seconds(model['expires_in'])}"
    return f"on demand, {state}"


def _describe_seconds(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def _describe_task(model: Json) -> str:
    if model["task"] == "embed":
        return f"embeds in {model['dimensions']:,} dimensions, "
    if model["task"] == "rerank":
        return "reranks, "
    return "sees pictures, " if model["can_see"] else ""


def _describe_origin(model: Json) -> str | None:
    if not model["adapter"]:
        return model["base"] and f"from {model['base']}"
    return f"{model['base'] or 'served'} with the adapter {model['adapter']}"


def _further_names(model: Json) -> list[str]:
    """Those from `load --name`, and not the ways in which its path was typed."""
    given = (model["options"] or {}).get("names", ())
    return [name for name in model["other_names"] if name in given]


def _describe_training(progress: Json) -> str:
    parts = [f"training: step {progress['step']:,} of {progress['steps']:,}"]
    for label, curve in (("loss", progress["losses"]), ("validation loss", progress["validation_losses"])):
        if curve:
            _, loss = curve[-1]
            parts.append(f"{label} {loss:.4f}")
    return ", ".join([*parts, f"{progress['tokens_per_second']:,.0f} tokens/s"])


def _shard_rows(model: Json) -> Table:
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    stage_starts = sorted({shard["layers"][0] for shard in model["shards"]})
    # Replica and rank get a column only where there is more than one.
    columns = [column for column in ("replica", "rank") if any(shard[column] for shard in model["shards"])]
    for shard in sorted(model["shards"], key=lambda shard: (shard["replica"], shard["layers"], shard["rank"])):
        start, end = shard["layers"]
        left = min(start * MAP_WIDTH // model["layers"], MAP_WIDTH - 1)
        right = max(end * MAP_WIDTH // model["layers"], left + 1)
        colour = _COLOURS[stage_starts.index(start) % len(_COLOURS)]
        rows.add_row(
            plain_text(shard["worker"]),
            *(f"{column} {shard[column]}" for column in columns),
            f"layers {start}-{end - 1}",
            _bar(left, right, MAP_WIDTH, colour),
            _describe_shard(shard),
        )
    return rows


def _overview(status: Json, workers: Table, summary: str, requests: Sequence[RequestStatus]) -> RenderableType:
    models = [shard_map(model) for model in status["models"]] or [Text("No model is served.")]
    parts = [*models, "", workers if status["workers"] else Text("No workers have joined."), "", Text(summary)]
    if standby := status["standby"]:
        line = f"The standby at {standby['address']} is {standby['state']}. {standby['problem'] or ''}".rstrip()
        parts.append(plain_text(line, "" if standby["state"] == "ready" else "yellow"))
    if requests:
        parts += ["", _request_rows(requests[:_REQUESTS_SHOWN])]
        if (more := sum(status["requests"].values()) - _REQUESTS_SHOWN) > 0:
            parts.append(Text(f"and {more:,} more"))
    return Group(*parts)


def _request_rows(requests: Sequence[RequestStatus]) -> Table:
    rows = [
        (
            request.id,
            request.model,
            request.state,
            _describe_seconds(request.age_seconds),
            f"{request.prompt_tokens:,}",
            f"{request.generated_tokens:,}",
        )
        for request in requests
    ]
    return plain_table(("request", "model", "state", "age", "prompt", "generated"), rows)


def _idle_workers(status: Json) -> set[str]:
    placed = {shard["worker"] for model in status["models"] for shard in model["shards"]}
    placed |= {model["draft_shard"]["worker"] for model in status["models"] if model["draft_shard"]}
    return {worker["name"] for worker in status["workers"] if worker["state"] == "ready"} - placed


def _describe_load(status: Json) -> str:
    requests = status["requests"]
    totals = status["totals"]
    load = f"{requests['running']} running, {requests['queued']} queued, {status['tokens_per_second']:.1f} tokens/s"
    if totals["drafted_tokens"]:
        load += f", {totals['accepted_tokens'] / totals['drafted_tokens']:.0%} of drafts right"
    return load


def _describe_memory(worker: Json) -> str:
    return f"{format_bytes(worker['used_bytes'])} of {format_bytes(worker['memory_bytes'])}"


def _bar(left: int, right: int, width: int, colour: str) -> Text:
    filled = ("#" if stderr.options.ascii_only else "█") * (right - left)
    return Text.assemble(("." * left, "dim"), (filled, colour), ("." * (width - right), "dim"))


def _describe_shard(shard: Json) -> str:
    """Its size once it is ready, and until then how far it is."""
    if shard["state"] == "ready":
        return format_bytes(shard["weight_bytes"])
    return describe_progress(shard["progress"]) if shard["progress"] else "loading"


def describe_progress(progress: Json) -> str:
    if progress["phase"] == "linking":
        return "linking up with the other ranks"
    if progress["phase"] == "compiling":
        return f"compiling kernels, {progress['done']} of {progress['total']}"
    return f"{progress['phase']} {format_bytes(progress['done'])} of {format_bytes(progress['total'])}"
