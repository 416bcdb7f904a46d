"""The workers by which a machine lends its GPUs and its processor together: one for each GPU, and one beside them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from shardctl.shared.errors import WorkerError
from shardctl.supervision import ChildProcess

if TYPE_CHECKING:
    from shardctl.worker.engines.base import Device

_POLL_SECONDS = 0.1


def gpus_with_own_memory(engine: str, device: str | None) -> list["Device"]:
    """Those that the options choose. Beside a GPU that computes in main memory, the processor could hold no more."""
    from shardctl.worker.engines import accelerators_of

    gpus = [gpu for gpu in accelerators_of(engine) if gpu.has_own_memory]
    if device is None:
        return gpus
    return [gpu for gpu in gpus if gpu.name in (device.upper(), f"{device.upper()}:0")]


class WorkerGroup:
    """Child processes: a worker on each of some GPUs, and a `cpu` worker for the layers that those cannot hold."""

    def __init__(self, flags: Mapping[str, object], key: str | None) -> None:
        """`flags` are options of `shardctl worker`, for all of them."""
        self.children: list[ChildProcess] = []  # the processor's is the last
        self.notes: list[str] = []  # on GPUs that are not used
        self._flags = flags
        self._key = key
        self._is_draining = False

    def start(self, gpus: Sequence["Device"], names: Sequence[str], cpu_name: str) -> None:
        """Return once all have started. A GPU that does not work is left out, unless the flags ask for it."""
        from shardctl.worker.engines import unused_note

        is_asked_for = self._flags["engine"] != "auto" or self._flags["device"] is not None
        for gpu, name in zip(gpus, names, strict=True):
            self._spawn(name, engine=gpu.engine, device=gpu.name)
        for gpu, child in zip(gpus, list(self.children), strict=True):
            try:
                child.wait_until_started(WorkerError)
            except WorkerError as error:
                if is_asked_for:
                    raise
                self.notes.append(unused_note(gpu, str(error)))
                self.children.remove(child)
                child.stop(0)
        # Last, so that it sees the main memory that the others leave, and measures its speed undisturbed.
        working = len(self.children)
        self._spawn(cpu_name if working else names[0], engine="cpu", device=None, beside_gpus=working)
        self.children[-1].wait_until_started(WorkerError)

    def drain(self) -> None:
        """Have all hand their shards over and exit. Asked a second time, they do not wait."""
        self._is_draining = True
        for child in self.children:
            child.terminate()

    def pass_signal_on(self) -> None:
        self._is_draining = True
        if os.name != "nt":  # where Ctrl-C reaches the children too
            self.drain()

    def wait(self, on_failure: Callable[[str], None]) -> bool:
        """Return whether all ended well, once none is left. When the first is drained, the others follow it."""
        running = list(self.children)
        failures: set[str] = set()
        while running:
            time.sleep(_POLL_SECONDS)
            for child in [child for child in running if child.exit_message]:
                running.remove(child)
                failure = child.failure_message()
                if failure is None and child is self.children[0] and not self._is_draining:
                    self.drain()
                if failure and failure not in failures:  # a wrong key is wrong for all
                    failures.add(failure)
                    on_failure(failure)
        return not failures

    def _spawn(self, name: str, **own_flags: object) -> None:
        flags = {**self._flags, **own_flags, "name": name}
        self.children.append(ChildProcess(name=f"process of {name}", command="worker", options=flags, key=self._key))
