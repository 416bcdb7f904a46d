"""A TCP relay on loopback that a test can cut and listen in on."""

import contextlib
import socket
import struct
import threading

from tests.processes import free_port


class Proxy:
    """Relays a port and the next. `cut_inside` resets one connection halfway through its next write of that size."""

    def __init__(self, target_port, offsets=(0, 1)):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.seen = bytearray()
        self.cut_inside = None
        self.cuts = self.hang_ups = 0
        self._listeners, self._sockets = [], []
        for offset in offsets:
            listener = socket.create_server(("127.0.0.1", self.port + offset))
            self._listeners.append(listener)
            threading.Thread(target=self._accept, args=(listener, target_port + offset), daemon=True).start()

    def _accept(self, listener, target_port):
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", target_port))
                except OSError:
                    self.hang_ups += 1
                    near.close()
                    continue
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                if self.cut_inside and len(data) >= self.cut_inside:
                    self.cut_inside, self.cuts = None, self.cuts + 1
                    sink.sendall(data[: len(data) // 2])
                    break
                sink.sendall(data)
        for end in (source, sink):
            _reset(end)

    def reset_all(self):
        for end in self._sockets[:]:
            _reset(end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self._listeners + self._sockets:
            _reset(end)


def _reset(end):
    with contextlib.suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        end.shutdown(socket.SHUT_RD)  # wakes the thread that is reading it
    end.close()
