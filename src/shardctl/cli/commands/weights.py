"""`pull` and `models`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TransferSpeedColumn
from rich.progress import Progress as Bars

from shardctl.cli.commands.cache import cache_entries
from shardctl.cli.options import MODEL_HELP, BrokerOptions, JsonFlag
from shardctl.cli.terminal import plain_table, say, start_logging, stderr
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import BrokerError, InvalidRequestError, ModelError
from shardctl.shared.models.aliases import ALIASES, model_name
from shardctl.shared.protocol.progress import Progress

if TYPE_CHECKING:
    from shardctl.shared.checkpoint.manifest import Manifest
    from shardctl.shared.models.spec import Source

_MODEL = typer.Argument(help=MODEL_HELP)


def pull(
    model: Annotated[str, _MODEL],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    mmproj: Annotated[
        str, typer.Option(help="The vision tower of a GGUF model; auto takes the file beside it, and off none.")
    ] = "auto",
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter on the Hub, to download as well.")] = None,
) -> None:
    """Download a whole model, so that this machine can run it offline or serve it to workers."""
    from shardctl.shared.checkpoint.sources import open_container, pin
    from shardctl.worker.weights.checkpoint import Checkpoint

    start_logging("info")
    source = pin(model_name(model), revision)
    if adapter is not None:
        _pull_adapter(adapter, source)
        if source.is_folder:
            return
    if source.is_folder:
        raise InvalidRequestError(f"{model} is on this machine, so there is nothing to download.")
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Bars(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        bar = bars.add_task("downloading", total=None)

        def show(progress: Progress) -> None:
            bars.update(bar, description=progress.phase, completed=progress.done, total=progress.total or None)

        manifest = _runnable_part(source, mmproj)
        open_container(source).tokenizer_files()
        Checkpoint(manifest.source, show).fetch(manifest.tensors)
    _say_pulled(source, manifest)


def _pull_adapter(name: str, base: "Source") -> None:
    """One that does not fit is refused before its base is downloaded."""
    from shardctl.broker.models.resolver import open_adapter
    from shardctl.shared.checkpoint.sources import load_manifest, pin_adapter
    from shardctl.worker.weights.checkpoint import Checkpoint

    source = pin_adapter(name)
    open_adapter(source, load_manifest(base))
    checkpoint = Checkpoint(source, lambda _: None)
    checkpoint.fetch(checkpoint.manifest.tensors)
    _say_pulled(source, checkpoint.manifest)


def _say_pulled(source: "Source", manifest: "Manifest") -> None:
    size = sum(tensor.size for tensor in manifest.tensors.values())
    say(f"{source.location} at {source.version[:12]} is on this machine ({format_bytes(size)}).")


def _runnable_part(source: "Source", mmproj: str) -> "Manifest":
    """What cannot run is not worth gigabytes."""
    from msgspec.structs import replace

    from shardctl.shared.checkpoint.mmproj_choice import manifest_with_mmproj
    from shardctl.shared.checkpoint.sources import load_manifest

    manifest = load_manifest(source)
    manifest.architecture()
    try:
        whole = manifest_with_mmproj(source, mmproj) or manifest
        if mmproj != "off" and whole.tower():
            return whole
    except ModelError as error:
        if mmproj != "auto":
            raise
        say(f"Its vision tower is left out. {error}")
    return replace(manifest, tensors=manifest.language_tensors)


def models(broker: BrokerOptions, as_json: JsonFlag = False) -> None:
    """Show the models that a running cluster serves, and the aliases of well-known ones."""
    served = []
    why_none = "The broker serves no model."
    try:
        with broker.connect(connect_timeout=1) as client:
            served = [model for model in client.status()["models"] if model["state"] != "failed"]
    except BrokerError:
        if broker != BrokerOptions():  # the user named a broker, so its absence is an error
            raise
        why_none = f"No broker answers at {broker.address}."
    if as_json:
        print(json.dumps({"served": served, "aliases": ALIASES}, indent=2))
        return
    cached = {entry.model for entry in cache_entries()}
    alias_rows = [(alias, id, "yes" if id in cached else "") for alias, id in ALIASES.items()]
    served_rows = [
        (model["id"], model["state"], model["dtype"] or "", model["context"] or "", len(model["shards"]))
        for model in served
    ]
    console = Console(highlight=False)
    console.print(plain_table(("alias", "Hugging Face id", "in the cache"), alias_rows), "")
    if served:
        console.print(plain_table(("served", "state", "dtype", "context", "shards"), served_rows))
    else:
        console.print(why_none)
