"""`load`, `unload` and `plan`."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from shardctl.cli.loading import show_loading
from shardctl.cli.options import MODEL_HELP, BrokerOptions, JsonFlag, ModelOptions
from shardctl.cli.terminal import plain_table, plain_text, say, start_logging, stderr
from shardctl.client.admin import AdminClient
from shardctl.client.loading import LOAD_FAILURES, LoadKwargs, parse_serve_options
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import CapacityError, InvalidRequestError
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport, Status

ModelArgument = Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)]


def load(
    options: ModelOptions,
    broker: BrokerOptions,
    name: ModelArgument = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", help="What clients call it, in place of MODEL; may be repeated.")
    ] = None,
    default: Annotated[bool, typer.Option("--default", help="Requests that name no model go to it.")] = False,
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="Place it at its first request, and let it give way while it is idle.")
    ] = False,
    keep_alive: Annotated[
        str | None,
        typer.Option(help="How long an on-demand model stays after its last request: 5m by default, -1 for no limit."),
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait until it can answer.")] = True,
) -> None:
    """Have a running cluster serve one more model, or replace one, from now on and after a restart."""
    typed = _one_model(name, options)
    keywords = options.keywords() | LoadKwargs(name=names, default=default, on_demand=on_demand, keep_alive=keep_alive)
    serve_options = parse_serve_options(typed, keywords)
    id = serve_options.id
    with broker.connect() as client:
        is_new = all(model["id"] != id for model in client.status()["models"])
        client.load(typed, wait=False, **keywords)
        if not wait:
            return
        try:
            show_loading(client, name=id)
        except LOAD_FAILURES:
            if is_new:  # leave the cluster as it was
                client.unload(id)
            raise
        if serve_options.on_demand and client.status()["workers"] and (problem := client.plan(serve_options).problem):
            say(f"Its requests will fail as the cluster is now. {problem}", "yellow")


def unload(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="The model's name in `shardctl status`.")],
    broker: BrokerOptions,
) -> None:
    """Stop serving a model. Its requests fail, and its weights stay on the workers' disks."""
    with broker.connect() as client:
        client.unload(name)
    say(f"{name} is no longer served.")


def plan(
    options: ModelOptions,
    broker: BrokerOptions,
    name: ModelArgument = None,
    machines: Annotated[Path | None, typer.Option(help="Plan for the machines in this file, not a cluster.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a model would go, how fast it would be, and why each worker is in or out. Changes nothing."""
    start_logging("off")
    serve_options = parse_serve_options(_one_model(name, options), options.keywords())
    if machines:
        report = _plan_for_file(serve_options, machines)
    else:
        with broker.connect() as client, stderr.status("Planning", spinner_style="none"):
            report = client.plan(_as_served(client, _one_model(name, options), serve_options))
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    elif not report.problem:
        _print_plan(report)
    if report.problem:
        raise CapacityError(report.problem)


def _one_model(name: str | None, options: ModelOptions) -> str:
    if (name is None) == (options.model is None):
        raise InvalidRequestError("Name one model, as MODEL or with --model.")
    return name or options.model or ""


def _as_served(client: AdminClient, typed: str, options: ServeOptions) -> ServeOptions:
    """A name from `load --name` stands for that model and, unless others are given, for its options."""
    for model in msgspec.convert(client.status(), Status).models:
        served = model.options
        if served and served.names and typed in (model.id, *model.other_names):
            if options == ServeOptions(options.name):
                return served
            return msgspec.structs.replace(options, name=served.name, names=served.names)
    return options


def _plan_for_file(order: ServeOptions, path: Path) -> PlanReport:
    from shardctl.broker.core.planning import contexts, draft_host, explain
    from shardctl.broker.models.resolver import CheckpointResolver, describe_manifest, read_config_alone
    from shardctl.cli.machines import read_machines
    from shardctl.worker.engines import support_of

    machines = read_machines(path)
    config_alone = read_config_alone(order.name)
    model = describe_manifest(config_alone, order) if config_alone else CheckpointResolver().describe(order)
    unable = {
        machine.name: inability
        for machine in machines
        if (inability := explain.inability(model, machine.engine, support_of(machine.engine)))
    }
    able = [machine for machine in machines if machine.name not in unable]
    draft = (
        CheckpointResolver().describe_draft(order, model, is_trusted=bool(config_alone)) if order.draft_model else None
    )
    hosts = [machine for machine in machines if draft and draft.runs_on(support_of(machine.engine))]
    found = draft_host.plan_beside(draft, hosts, contexts.choices(model), able, order)
    return draft_host.add_to_report(
        explain.report(found.model, able, order, found.placement, unable), draft, hosts, found
    )


def _print_plan(report: PlanReport) -> None:
    shards = {shard.worker: shard for shard in report.shards}
    # Replica and rank get a column only where there is more than one.
    columns = [column for column in ("replica", "rank") if any(getattr(shard, column) for shard in report.shards)]
    rows = []
    for verdict in report.workers:
        if shard := shards.get(verdict.worker):
            start, end = shard.layers
            numbers = [getattr(shard, column) for column in columns]
            cells = [f"{start}-{end - 1}", *numbers, format_bytes(shard.memory_bytes)]
        else:
            cells = ["out", *("" for _ in columns), ""]
        rows.append([verdict.worker, *cells, verdict.reason])
    console = Console(highlight=False)
    weights = f"{format_bytes(report.weight_bytes)} of {report.dtype}" if report.weight_bytes else report.dtype
    if report.tower_bytes:
        weights += f" and a vision tower of {format_bytes(report.tower_bytes)}"
    details = f" {weights}, {report.layers} layers, context {report.context:,}\n"
    console.print(plain_text(report.model, "bold"), details)
    console.print(plain_table(("worker", "layers", *columns, "memory", "why"), rows))
    if not report.gives_vectors:
        console.print(
            f"\nPredicted: {report.tokens_per_second:.1f} tokens/s for one stream, "
            f"and {report.total_tokens_per_second:.0f} in all under load."
        )
    if draft := report.draft_shard:
        place = f"The draft model takes {format_bytes(draft.memory_bytes)} on {draft.worker}."
        speed = f"If 70% of its guesses are right, one stream gets {report.drafted_tokens_per_second:.1f} tokens/s."
        console.print(plain_text(f"{place} {speed}"))
    for remark in (report.suggestion, report.note):
        if remark:
            console.print(plain_text(remark))
