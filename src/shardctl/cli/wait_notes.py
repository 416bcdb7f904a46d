"""Notes on why an answer does not come, for `generate`, `chat` and `embed`."""

import contextlib
import threading
from collections.abc import Iterator

from shardctl.cli.terminal import say
from shardctl.client.admin import AdminClient
from shardctl.shared.errors import CapacityError, ShardctlError
from shardctl.shared.protocol.status import ModelStatus, Task

_POLL_SECONDS = 2.0


@contextlib.contextmanager
def noting_waits(client: AdminClient, name: str | None, task: Task = "generate") -> Iterator[None]:
    """Say what the model waits for, at once and whenever that changes. Raise if it is for another task."""
    has_ended = threading.Event()

    def watch(last: str | None) -> None:
        while not has_ended.wait(_POLL_SECONDS):
            with contextlib.suppress(ShardctlError):  # the answer itself reports a lost broker
                last = _note(client.find_model(name, task), last)

    first_note = _note(client.find_model(name, task), None)
    threading.Thread(target=watch, args=(first_note,), name="waits", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _note(model: ModelStatus, last: str | None) -> str | None:
    reason = _reason_to_wait(model)
    if reason and reason != last:
        say(reason, "dim")
    return reason


def _reason_to_wait(model: ModelStatus) -> str | None:
    if model.state == "ready" or (model.state == "idle" and not model.problem):
        return None
    if model.problem is None:
        return f"{model.id} is {model.state}."
    error = model.problem.error()
    is_refused_at_once = model.state == "failed" and not isinstance(error, CapacityError)
    return None if is_refused_at_once else str(error)
