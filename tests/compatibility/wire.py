"""The client's protocol on raw sockets, and the cluster that it is recorded on and replayed to.

A recorded connection is a list of lines, each `DIRECTION TYPE FRAME...` with the frames in base64. The direction is
`sent` by the client, `received` on its DEALER, or `published` on its stream.
"""

import base64
import contextlib
import dataclasses
import json
import threading
from dataclasses import dataclass

import msgpack
import zmq

from shardctl import Client, ShardctlError
from tests.hub import OPEN, TOKEN, Hub
from tests.processes import READY_SECONDS, Processes, free_port, wait_until

# A model on the Hub has the same name and version on every machine, unlike one in a folder.
COMMIT = "c0ffee00" * 5
SEED = 7


@dataclass(frozen=True)
class Message:
    """A header and any payload, as they crossed the wire."""

    direction: str
    frames: list[bytes]

    @classmethod
    def parse(cls, line):
        direction, _, *frames = line.split()
        return cls(direction, [base64.b64decode(frame) for frame in frames])

    @property
    def header(self):
        return msgpack.unpackb(self.frames[0])

    @property
    def fields(self):
        return self.header["message"]

    @property
    def type(self):
        return self.fields["type"]

    def __str__(self):
        return " ".join([self.direction, self.type, *(base64.b64encode(frame).decode() for frame in self.frames)])


@contextlib.contextmanager
def tiny_hub_cluster(folder):
    """A broker and one worker. Yields their `Processes`."""
    with Hub(folder / "huggingface") as hub, Processes(folder) as processes:
        hub.commit = COMMIT
        config = json.loads(hub.files["config.json"]) | {"max_position_embeddings": 1024}  # room to describe a tool
        hub.files["config.json"] = json.dumps(config).encode()
        processes.env |= hub.env | {"HF_TOKEN": TOKEN}
        processes.broker("--model", OPEN, "--replicas", 1, "--stages", 1, "--capacity-wait", 0)
        processes.worker("a", "--engine", "cpu")
        with Client(processes.address) as client:
            wait_until(lambda: _is_ready(client), READY_SECONDS)
        yield processes


def _is_ready(client):
    """Without a wait for capacity, `wait_ready` gives up before the worker has joined."""
    with contextlib.suppress(ShardctlError):
        return client.status()["models"][0]["state"] == "ready"
    return False


def start_spare_worker(processes):
    """One that is too small to be given any layers."""
    worker = processes.worker("spare", "--engine", "cpu", "--memory", "1MB")
    with Client(processes.address) as client:
        wait_until(lambda: [w["state"] for w in client.status()["workers"]] == ["ready", "ready"], READY_SECONDS)
    return worker


def outcome_of(client, call):
    """What a call of a `Client` method returns or raises, without the ids that it makes up for tool calls."""
    try:
        result = getattr(client, call["method"])(*call["arguments"], **call["keywords"])
    except ShardctlError as error:
        return {"raises": type(error).__name__, "message": str(error)}
    if dataclasses.is_dataclass(result):
        result = dataclasses.asdict(result)
        for tool_call in result["tool_calls"]:
            del tool_call["id"]
    return {"returns": result}


class RawClient:
    """A client's two sockets."""

    def __init__(self, port):
        self._context = zmq.Context()
        self._dealer, self._stream = self._context.socket(zmq.DEALER), self._context.socket(zmq.SUB)
        self._dealer.connect(f"tcp://127.0.0.1:{port}")
        self._stream.connect(f"tcp://127.0.0.1:{port + 1}")

    def send(self, message):
        """A hello is repeated until something is published."""
        if message.type == "hello":
            self._stream.subscribe(message.fields["topic"])
            wait_until(lambda: self._dealer.send_multipart(message.frames) or self._stream.poll(100))
        else:
            self._dealer.send_multipart(message.frames)

    def receive(self, direction):
        socket = self._stream if direction == "published" else self._dealer
        assert socket.poll(60_000), f"nothing was {direction}"
        frames = socket.recv_multipart()
        return Message(direction, frames[1:] if direction == "published" else frames)

    def close(self):
        self._context.destroy(linger=0)


class RawBroker:
    """A broker's two sockets on a free port, with a thread that calls `poll` until the `with` block ends."""

    def __init__(self):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.context = zmq.Context()
        self.router, self.publisher = self.context.socket(zmq.ROUTER), self.context.socket(zmq.PUB)
        self.router.bind(f"tcp://127.0.0.1:{port}")
        self.publisher.bind(f"tcp://127.0.0.1:{port + 1}")
        self._is_closing = False
        self._thread = threading.Thread(target=self._run)

    def poll(self):
        raise NotImplementedError

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closing = True
        self._thread.join()
        self.context.destroy(linger=0)

    def _run(self):
        while not self._is_closing:
            self.poll()
