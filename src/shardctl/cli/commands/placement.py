"""`load`, `unload` and `plan`."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from shardctl.cli.options import BrokerOptions, JsonFlag, ModelOptions
from shardctl.cli.terminal import say, start_logging, stderr
from shardctl.cli.views import plain_table, plain_text, show_loading
from shardctl.client.admin import canonical_model_name
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import CapacityError, InvalidRequestError, ModelError
from shardctl.shared.models.config import FAMILIES
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport

Name = Annotated[str | None, typer.Argument(metavar="MODEL", help="A Hugging Face id, an alias, or a folder.")]


def load(
    options: ModelOptions,
    broker: BrokerOptions,
    name: Name = None,
    wait: Annotated[bool, typer.Option(help="Wait until it can answer.")] = True,
) -> None:
    """Have a running cluster serve one more model, from now on and after a restart."""
    order = _order(name, options)
    with broker.connect() as operator:
        is_new = all(model["id"] != order.name for model in operator.status()["models"])
        operator.load(order)
        try:
            if wait:
                show_loading(operator, name=order.name)
        except (ModelError, CapacityError, InvalidRequestError):
            if is_new:
                operator.unload(order.name)
            raise


def unload(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="As in `shardctl status`.")], broker: BrokerOptions
) -> None:
    """Stop serving a model. Its requests fail, and its weights stay on the workers' disks."""
    with broker.connect() as operator:
        operator.unload(operator.resolve_model(name) or name)
    say(f"{name} is no longer served.")


def plan(
    options: ModelOptions,
    broker: BrokerOptions,
    name: Name = None,
    machines: Annotated[Path | None, typer.Option(help="Plan for the machines in this file, not a cluster.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a model would go, how fast it would be, and why each worker is in or out. Changes nothing."""
    start_logging("off")
    order = _order(name, options)
    if machines:
        report = _plan_for_file(order, machines)
    else:
        with broker.connect() as operator, stderr.status("Planning", spinner_style="none"):
            report = operator.plan(order)
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    elif not report.problem:
        _show(report)
    if report.problem:
        raise CapacityError(report.problem)


def _order(name: str | None, options: ModelOptions) -> ServeOptions:
    if (name is None) == (options.model is None):
        raise InvalidRequestError("Name one model, as MODEL or with --model.")
    return options.order(canonical_model_name(name or options.model or ""))


def _plan_for_file(order: ServeOptions, path: Path) -> PlanReport:
    from shardctl.broker.core.planning.explain import report
    from shardctl.broker.core.planning.planner import place
    from shardctl.broker.models.resolver import CheckpointResolver
    from shardctl.cli.machines import read_machines

    machines, model = read_machines(path), CheckpointResolver().describe(order)
    family = model.architecture.family
    unable = {m.name: f"only mlx runs {family}" for m in machines if family not in FAMILIES and m.engine != "mlx"}
    able = [machine for machine in machines if machine.name not in unable]
    return report(model, able, order, place(model, able, order), unable)


def _show(report: PlanReport) -> None:
    console, shards = Console(highlight=False), {shard.worker: shard for shard in report.shards}
    places = [place for place in ("replica", "rank") if any(getattr(shard, place) for shard in report.shards)]
    rows = []
    for verdict in report.workers:
        cells: list[object] = ["out", *[""] * (len(places) + 1)]
        if shard := shards.get(verdict.worker):
            layers = f"{shard.layers[0]}-{shard.layers[1] - 1}"
            cells = [layers, *(getattr(shard, place) for place in places), format_bytes(shard.memory_bytes)]
        rows.append([verdict.worker, *cells, verdict.reason])
    console.print(
        plain_text(report.model, "bold"), f" {report.dtype}, {report.layers} layers, context {report.context:,}\n"
    )
    console.print(plain_table(("worker", "layers", *places, "memory", "why"), rows))
    one, total = report.tokens_per_second, report.total_tokens_per_second
    console.print(f"\nPredicted: {one:.1f} tokens/s for one stream, and {total:.0f} in all under load.")
    for remark in filter(None, (report.suggestion, report.note)):
        console.print(plain_text(remark))
