"""`cache`: the weights that this machine keeps."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from shardctl.cli.options import MODEL_HELP, JsonFlag
from shardctl.cli.terminal import plain_table, say
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.aliases import model_name
from shardctl.shared.models.references import absolute, expanded, local_reference, parse_reference

_MODEL = typer.Argument(help=MODEL_HELP)

app = typer.Typer(help="List or remove the weights that this machine keeps.")


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_cache(as_json)


@app.command("list")
def list_cache(as_json: JsonFlag = False) -> None:
    """Show what was fetched and converted for each model. The Hugging Face cache has its own tool, `hf cache`."""
    entries = cache_entries()
    if as_json:
        print(json.dumps([vars(entry) for entry in entries], indent=2, default=str))
    elif entries:
        rows = [
            (entry.model, entry.version[:12], format_bytes(entry.fetched_bytes), format_bytes(entry.converted_bytes))
            for entry in entries
        ]
        Console(highlight=False).print(plain_table(("model", "version", "fetched", "converted"), rows))
    else:
        from shardctl.shared.checkpoint.tensor_cache import weights_folder  # imports NumPy, which `--help` should not

        say(f"There are no weights in {weights_folder()}.")


@app.command()
def remove(
    model: Annotated[str | None, _MODEL] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model.")] = False,
) -> None:
    """Remove every version of a model. Its own folder and the Hugging Face cache are left alone."""
    is_named = model is not None
    if is_named == everything:  # both, or neither
        raise InvalidRequestError("Name one model, or pass --all.")
    selected = [entry for entry in cache_entries() if model is None or _is_named(entry.model, model)]
    if not selected and not everything:
        raise ModelNotFoundError(f"The cache holds nothing of {model}. `shardctl cache` lists what it holds.")
    for entry in selected:
        try:
            shutil.rmtree(entry.folder)
        except OSError as error:
            raise ModelError(f"{entry.folder} cannot be removed: {error.strerror}.") from None
    say(f"Freed {format_bytes(sum(entry.fetched_bytes + entry.converted_bytes for entry in selected))}.")


def _is_named(location: str, typed: str) -> bool:
    """A repository or a folder stands for all of its GGUF models. The files need not exist any more."""
    from shardctl.shared.checkpoint.gguf.file_names import is_gguf, matching_models, parts_of

    name = model_name(typed)
    if location in (name, str(absolute(expanded(parts_of(typed)[0])))):
        return True
    if local := local_reference(name):
        place, wanted = f"{absolute(local.path)}{os.sep}", local.gguf
    elif on_hub := parse_reference(name):
        place, wanted = f"{on_hub.repository}:", on_hub.gguf
    else:
        return False
    file = location.removeprefix(place)
    return location.startswith(place) and is_gguf(file) and bool(matching_models(parts_of(file), wanted))


@dataclass(frozen=True)
class CacheEntry:
    """What the weight cache holds of one version of a model."""

    model: str
    version: str
    fetched_bytes: int  # tensors as they were published
    converted_bytes: int  # tensors as engines load them
    folder: Path


def cache_entries() -> list[CacheEntry]:
    from shardctl.shared.checkpoint.pair import without_mmproj
    from shardctl.shared.checkpoint.tensor_cache import read_manifest, weights_folder

    entries = []
    for folder in sorted(path for path in weights_folder().glob("*") if path.is_dir()):
        manifest = read_manifest(folder)
        fetched_bytes = _folder_bytes(folder / "tensors")
        total_bytes = sum(_folder_bytes(subfolder) for subfolder in folder.glob("*/"))
        entries.append(
            CacheEntry(
                model=manifest.source.location if manifest else folder.name,
                version=without_mmproj(manifest.source).version if manifest else "",
                fetched_bytes=fetched_bytes,
                converted_bytes=total_bytes - fetched_bytes,
                folder=folder,
            )
        )
    return entries


def _folder_bytes(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(OSError):  # a temporary file that has just been renamed
            total += file.stat().st_size
    return total
