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
    expect_worker: Annotated[str | None, typer.Option(help="Fail unless this worker is there: a health check.")] = None,
) -> None:
    """Show the workers, shards, requests and speed of a running cluster."""
    with broker.connect() as client:
        found = client.status()
    if expect_worker is not None and not any(worker["name"] == expect_worker for worker in found["workers"]):
        raise WorkerError(f"No worker {expect_worker!r} has joined the broker at {broker.address}.")
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        Console(highlight=False).print(status_view(found))


def drain(worker: Annotated[str, typer.Argument(help="Its name in `shardctl status`.")], broker: BrokerOptions) -> None:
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
        say("These keys are new, for a broker on this machine. To join another, use the keys of its machine.")
    if rotate:
        keyring.rotate(role for role in ROLES if rotate in (role, "both"))
    shown = {role: keyring.key(role).reveal() for role in ROLES}
    print(json.dumps(shown, indent=2) if as_json else "\n".join(f"{role:8} {key}" for role, key in shown.items()))
