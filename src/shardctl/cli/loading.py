"""The live display of a model that is loading."""

import time
from collections.abc import Callable

import msgspec
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from shardctl.cli.terminal import plain_text, say, stderr
from shardctl.cli.views import MAP_WIDTH, Json, describe_progress, shard_map
from shardctl.client.blocking import Client
from shardctl.client.loading import is_loaded
from shardctl.client.waiting import POLL_SECONDS
from shardctl.shared.errors import ModelNotFoundError
from shardctl.shared.protocol.status import ModelStatus


def show_loading(client: Client, check: Callable[[], None] = lambda: None, name: str | None = None) -> Json:
    """Show a model's progress until it is ready, and then its shard map. Return its status.

    Without `name`, it is the first model. `check` is called at each poll, and may raise. A named model raises as soon
    as the workers that are present turn out not to hold it; otherwise more workers are waited for.
    """
    logged: set[str] = set()
    with Live(console=stderr, transient=True, refresh_per_second=8) as live:
        spinner = Spinner("dots")
        while True:
            check()
            status = client.status()
            model: Json | None = next((model for model in status["models"] if name in (None, model["id"])), None)
            if model is None:
                raise ModelNotFoundError(f"{name} was unloaded.")
            if is_loaded(msgspec.convert(model, ModelStatus), has_workers=bool(name and status["workers"])):
                break
            spinner.update(text=plain_text(f"{model['id']}: {model['state']}"))
            live.update(Group(spinner, _loading_rows(model["shards"])))
            if not stderr.is_terminal:  # a log gets a line for each phase
                loading = [shard for shard in model["shards"] if shard["progress"]]
                phases = {f"{shard['worker']}: {shard['progress']['phase']}" for shard in loading}
                for phase in sorted(phases - logged):
                    say(phase)
                logged |= phases
            time.sleep(POLL_SECONDS)
    stderr.print(shard_map(model))
    return model


def _loading_rows(shards: list[Json]) -> Table:
    rows = Table.grid(padding=(0, 2), pad_edge=True)
    for shard in shards:
        if progress := shard["progress"]:
            bar = ProgressBar(total=progress["total"], completed=progress["done"], width=MAP_WIDTH)
            label = describe_progress(progress)
        else:
            bar = ProgressBar(total=1, completed=1 if shard["state"] == "ready" else 0, width=MAP_WIDTH)
            label = shard["state"]
        rows.add_row(plain_text(shard["worker"]), bar, label)
    return rows
