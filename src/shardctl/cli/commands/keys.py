"""`keys`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from shardctl.cli.options import JsonFlag
from shardctl.cli.terminal import say
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.keys import ROLES
from shardctl.shared.paths import state_folder


def keys(
    as_json: JsonFlag = False,
    rotate: Annotated[
        Literal["cluster", "client", "both"] | None,
        typer.Option(help="Replace a key. A running broker stops admitting the old one at once."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the keys and the broker's secret here, for a standby.")
    ] = None,
    import_: Annotated[
        Path | None, typer.Option("--import", metavar="FILE", help="Take this machine's keys from such a file.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="With --import: give up other keys here.")] = False,
) -> None:
    """Show the keys of this machine's broker: the cluster key admits workers, the client key only generates."""
    from shardctl.broker.auth.keyring import Keyring, import_keys

    if import_ and (rotate or export):
        raise InvalidRequestError("--import goes with neither --rotate nor --export.")
    if replace and not import_:
        raise InvalidRequestError("--replace needs --import.")
    if import_:
        import_keys(import_.expanduser(), state_folder(), may_replace=replace)
        say(f"This machine has the keys now. Delete {import_}: whoever reads it can pose as the broker.")
        return
    keyring = Keyring(state_folder())
    if keyring.is_new:
        say("These keys are new, for a broker on this machine. To join a broker elsewhere, run `shardctl keys` there.")
    if rotate:
        keyring.rotate(role for role in ROLES if rotate in (role, "both"))
        say(
            "A standby on another machine admits the old key until you carry the keys over, with --export and --import."
        )
    if export:
        keyring.export(export.expanduser())
        say(f"Take {export} to the standby's machine by a private way, and run `shardctl keys --import` on it there.")
        return
    revealed = {role: keyring.key(role).reveal() for role in ROLES}
    if as_json:
        print(json.dumps(revealed, indent=2))
    else:
        for role, key in revealed.items():
            print(f"{role:8} {key}")
