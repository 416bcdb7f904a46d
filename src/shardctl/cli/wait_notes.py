"""Notes on why an answer does not come, for `generate` and `chat`."""

import contextlib
import threading
from collections.abc import Iterator

from shardctl.cli.terminal import say
from shardctl.client.blocking import Client
from shardctl.shared.errors import CapacityError, Failure, ShardctlError
from shardctl.shared.models.aliases import full_name

_POLL_SECONDS = 2.0


@contextlib.contextmanager
def noting_waits(client: Client, name: str | None) -> Iterator[None]:
    """Say what the model waits for, at once and whenever that changes."""
    has_ended = threading.Event()

    def watch(last: str | None) -> None:
        while not has_ended.wait(_POLL_SECONDS):
            with contextlib.suppress(ShardctlError):  # the answer itself reports a lost broker
                last = _note(client, name, last)

    threading.Thread(target=watch, args=(_note(client, name, None),), name="waits", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _note(client: Client, name: str | None, last: str | None) -> str | None:
    reason = _reason_to_wait(client, name)
    if reason and reason != last:
        say(reason, "dim")
    return reason


def _reason_to_wait(client: Client, name: str | None) -> str | None:
    models = client.status()["models"]
    named = (model for model in models if name is None or full_name(name) in (model["id"], *model["other_names"]))
    model = next(named, None)
    if model is None or model["state"] == "ready":
        return None
    if model["problem"] is None:
        return f"{model['id']} is {model['state']}."
    error = Failure(**model["problem"]).error()
    is_refused_at_once = model["state"] == "failed" and not isinstance(error, CapacityError)
    return None if is_refused_at_once else str(error)
