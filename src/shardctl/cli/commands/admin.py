"""`status`, `cancel` and `drain`."""

import contextlib
import json
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from shardctl.cli.options import BrokerOptions, JsonFlag
from shardctl.cli.terminal import say
from shardctl.cli.views import status_view
from shardctl.shared.errors import AuthenticationError, WorkerError


def status(
    broker: BrokerOptions,
    as_json: JsonFlag = False,
    expect_worker: Annotated[
        str | None, typer.Option(help="Fail unless this worker has joined; for health checks.")
    ] = None,
) -> None:
    """Show the workers, shards, requests and speed of a running cluster."""
    with broker.connect() as client:
        cluster = client.status()
        requests = []
        if any(cluster["requests"].values()):
            with contextlib.suppress(AuthenticationError):  # a client key sees no one's requests
                requests = client.requests()
    if expect_worker is not None and not any(worker["name"] == expect_worker for worker in cluster["workers"]):
        raise WorkerError(f"No worker {expect_worker!r} has joined the broker at {broker.address}.")
    if as_json:
        print(json.dumps(cluster | {"open_requests": msgspec.to_builtins(requests)}, indent=2))
    else:
        Console(highlight=False).print(status_view(cluster, requests))


def cancel(
    request: Annotated[int, typer.Argument(metavar="ID", help="The request's id in `shardctl status`.")],
    broker: BrokerOptions,
) -> None:
    """End a request of any client, which is told that an operator cancelled it."""
    with broker.connect() as client:
        client.cancel_request(request)
    say(f"Request {request} was cancelled.")


def drain(
    worker: Annotated[str, typer.Argument(help="The worker's name in `shardctl status`.")], broker: BrokerOptions
) -> None:
    """Have a worker hand its shards over and exit. No answer is disturbed."""
    with broker.connect() as client:
        client.drain(worker)
    say(f"{worker} has left the cluster.")
