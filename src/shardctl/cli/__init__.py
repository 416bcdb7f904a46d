"""The `shardctl` command."""

import io
import sys
from typing import Annotated

import typer

import shardctl
from shardctl.cli.commands import (
    admin,
    batch,
    bench,
    cache,
    doctor,
    embed,
    evaluate,
    gateway,
    generate,
    keys,
    local,
    placement,
    serve,
    top,
    train,
    weights,
)
from shardctl.cli.options import with_option_groups
from shardctl.cli.terminal import say_error
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ShardctlError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# By the heading under which `--help` lists them.
_COMMANDS = {
    "On this machine": (local.run, local.up, doctor.doctor),
    "Across machines": (serve.broker, serve.worker, gateway.gateway, keys.keys, admin.drain),
    "Use a cluster": (generate.generate, generate.chat, batch.batch, embed.embed, admin.status, top.top, admin.cancel),
    "Models": (placement.load, placement.unload, placement.plan, weights.models, weights.pull, train.train),
    "Measure a cluster": (bench.bench, evaluate.eval_),
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel)(with_option_groups(_command))
app.add_typer(cache.app, name="cache", rich_help_panel="Models")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"shardctl {shardctl.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run a language model across several ordinary machines as if they were one."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and answers may hold what its encoding cannot
    try:
        app(prog_name="shardctl")
    except ShardctlError as error:
        say_error(error)
        is_wrong_usage = isinstance(error, InvalidRequestError) and not isinstance(error, ContextLengthError)
        sys.exit(2 if is_wrong_usage else 1)
