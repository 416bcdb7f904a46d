"""A relay on loopback that holds everything back, as a longer cable would."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

# Data, each piece with the time at which it is due.
_DelayQueue = SimpleQueue[tuple[float, bytes]]


@contextmanager
def delayed(port: int, seconds: float) -> Iterator[str]:
    """Yield an address that leads to the port, so much later in each direction."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_background(_accept, listener, port, seconds)
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def _accept(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        near = listener.accept()[0]
        far = socket.create_connection(("127.0.0.1", port))
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            queue = _DelayQueue()
            _in_background(_collect, source, queue, seconds)
            _in_background(_deliver, queue, sink)


def _collect(source: socket.socket, queue: _DelayQueue, seconds: float) -> None:
    while data := source.recv(1 << 18):
        queue.put((time.perf_counter() + seconds, data))


def _deliver(queue: _DelayQueue, sink: socket.socket) -> None:
    while True:
        due, data = queue.get()
        time.sleep(max(due - time.perf_counter(), 0))
        sink.sendall(data)


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        with suppress(OSError):
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()
