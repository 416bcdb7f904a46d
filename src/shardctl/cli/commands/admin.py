"""`status`, `drain` and `keys`."""

import json
from typing import Annotated, Literal

import typer
from rich.console import Console

from shardctl.cli.options import BrokerOptions, JsonFlag
from shardctl.cli.terminal import say
from shardctl.cli.views import status_view
from shardctl.shared.errors import WorkerError
from shardctl.shared.net.keys import ROLES
from shardctl.shared.paths import state_folder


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
    if expect_worker is not None and not any(worker["name"] == expect_worker for worker in cluster["workers"]):
        raise WorkerError(f"No worker {expect_worker!r} has joined the broker at {broker.address}.")
    if as_json:
        print(json.dumps(cluster, indent=2))
    else:
        Console(highlight=False).print(status_view(cluster))


def drain(
    worker: Annotated[str, typer.Argument(help="The worker's name in `shardctl status`.")], broker: BrokerOptions
) -> None:
    """Have a worker hand its shards over and exit. No answer is disturbed."""
    with broker.connect() as client:
        client.drain(worker)
    say(f"{worker} has left the cluster.")


def keys(
    as_json: JsonFlag = False,
    rotate: Annotated[
        Literal["cluster", "client", "both"] | None,
        typer.Option(help="Replace a key. A running broker stops admitting the old one at once."),
    ] = None,
) -> None:
    """Show the keys of this machine's broker: the cluster key admits workers, the client key only generates."""
    from shardctl.broker.auth.keyring import Keyring

    keyring = Keyring(state_folder())
    if keyring.is_new:
        say("These keys are new, for a broker on this machine. To join a broker elsewhere, run `shardctl keys` there.")
    if rotate:
        keyring.rotate(role for role in ROLES if rotate in (role, "both"))
    revealed = {role: keyring.key(role).reveal() for role in ROLES}
    if as_json:
        print(json.dumps(revealed, indent=2))
    else:
        for role, key in revealed.items():
            print(f"{role:8} {key}")
