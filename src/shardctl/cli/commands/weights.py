"""`pull`, `models` and `cache`."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TransferSpeedColumn
from rich.progress import Progress as Bars

from shardctl.cli.options import BrokerOptions, JsonFlag
from shardctl.cli.terminal import say, start_logging, stderr
from shardctl.cli.views import plain_table
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.checkpoint.tensor_cache import read_manifest, weights_folder
from shardctl.shared.errors import BrokerError, InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.aliases import ALIASES, model_name
from shardctl.shared.protocol.progress import Progress

_MODEL = typer.Argument(help="A Hugging Face id, an alias from `shardctl models`, or a folder.")

cache = typer.Typer(help="List or remove the weights that this machine keeps.")


def pull(
    model: Annotated[str, _MODEL],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
) -> None:
    """Download a whole model, so that this machine can run it offline or serve it to workers."""
    from shardctl.broker.text.tokenizer import fetch_files
    from shardctl.shared.checkpoint.repository import open_repository, pin
    from shardctl.shared.models.config import parse_config
    from shardctl.worker.weights.checkpoint import Checkpoint

    start_logging("info")
    source = pin(model_name(model), revision)
    if source.is_folder:
        raise InvalidRequestError(f"{model} is a folder on this machine, so there is nothing to download.")
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Bars(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        bar = bars.add_task("downloading", total=None)

        def show(progress: Progress) -> None:
            bars.update(bar, description=progress.phase, completed=progress.done, total=progress.total or None)

        checkpoint = Checkpoint(source, show)
        parse_config(checkpoint.manifest.config)  # what cannot run is not worth gigabytes
        fetch_files(open_repository(source))
        checkpoint.fetch(checkpoint.manifest.tensors)
    size = sum(tensor.size for tensor in checkpoint.manifest.tensors.values())
    say(f"{source.location} at {source.version[:12]} is on this machine ({format_bytes(size)}).")


def models(broker: BrokerOptions, as_json: JsonFlag = False) -> None:
    """Show the models that a running cluster serves, and the aliases of well-known ones."""
    served, absence = [], "The broker serves no model."
    try:
        with broker.connect(connect_timeout=1) as client:
            served = client.status()["models"]
    except BrokerError:
        if broker != BrokerOptions():
            raise
        absence = f"No broker answers at {broker.address}."
    if as_json:
        print(json.dumps({"served": served, "aliases": ALIASES}, indent=2))
        return
    stored = {entry.model for entry in _entries()}
    known = [(alias, id, "yes" if id in stored else "") for alias, id in ALIASES.items()]
    rows = [(m["id"], m["state"], m["dtype"] or "", m["context"] or "", len(m["shards"])) for m in served]
    console = Console(highlight=False)
    console.print(plain_table(("alias", "Hugging Face id", "in the cache"), known), "")
    console.print(plain_table(("served", "state", "dtype", "context", "shards"), rows) if rows else absence)


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_cache(as_json)


@cache.command("list")
def list_cache(as_json: JsonFlag = False) -> None:
    """Show what was fetched and converted for each model. The Hugging Face cache has its own tool, `hf cache`."""
    entries = _entries()
    if as_json:
        print(json.dumps([vars(entry) for entry in entries], indent=2, default=str))
    elif entries:
        rows = [
            (e.model, e.version[:12], format_bytes(e.fetched_bytes), format_bytes(e.converted_bytes)) for e in entries
        ]
        Console(highlight=False).print(plain_table(("model", "version", "fetched", "converted"), rows))
    else:
        say(f"There are no weights in {weights_folder()}.")


@cache.command()
def remove(
    model: Annotated[str | None, _MODEL] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model.")] = False,
) -> None:
    """Remove every version of a model. Its own folder and the Hugging Face cache are left alone."""
    if (model is None) != everything:
        raise InvalidRequestError("Name one model, or pass --all.")
    names = {model_name(model), str(Path(model).expanduser().resolve())} if model else set()
    doomed = [entry for entry in _entries() if everything or entry.model in names]
    if not doomed and not everything:
        raise ModelNotFoundError(f"The cache holds nothing of {model}. `shardctl cache` lists what it does.")
    for entry in doomed:
        try:
            shutil.rmtree(entry.folder)
        except OSError as error:
            raise ModelError(f"{entry.folder} cannot be removed: {error.strerror}.") from None
    say(f"Freed {format_bytes(sum(entry.fetched_bytes + entry.converted_bytes for entry in doomed))}.")


@dataclass(frozen=True)
class _Entry:
    model: str
    version: str
    fetched_bytes: int
    converted_bytes: int
    folder: Path


def _entries() -> list[_Entry]:
    entries = []
    for folder in sorted(path for path in weights_folder().glob("*") if path.is_dir()):
        manifest, fetched = read_manifest(folder), _size(folder / "tensors")
        model, version = (manifest.source.location, manifest.source.version) if manifest else (folder.name, "")
        entries.append(_Entry(model, version, fetched, sum(map(_size, folder.glob("*/"))) - fetched, folder))
    return entries


def _size(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(OSError):  # a draft that has just been renamed
            total += file.stat().st_size
    return total
