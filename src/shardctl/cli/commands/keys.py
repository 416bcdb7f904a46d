"""`keys`."""

import json
from typing import Annotated, Literal

import typer

from shardctl.cli.options import JsonFlag
from shardctl.cli.terminal import say
from shardctl.shared.net.keys import ROLES
from shardctl.shared.paths import state_folder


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
