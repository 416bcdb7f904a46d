"""Many workers in one process. They claim whatever they are told to hold, and to be too far away for a request."""

import random
import resource
import selectors
import sys
import time

import zmq

from benchmarks.hollow_worker import HollowEngine
from shardctl.shared.net.address import Address
from shardctl.shared.net.heartbeat import HEARTBEAT_SECONDS
from shardctl.shared.net.transport import Context, receive, send
from shardctl.shared.protocol.codec import decode_for_worker
from shardctl.shared.protocol.messages import Assign, Attach, Capabilities, Heartbeat, ShardReport
from shardctl.shared.protocol.speeds import Speeds

# Two of them hold SmolLM2-360M.
_MEMORY_BYTES = 1_000_000_000


class IdleWorker:
    """A worker that reports every shard as ready, and computes nothing."""

    def __init__(self, context: Context, broker: Address, number: int) -> None:
        name = f"extra-{number}"
        self._capabilities = Capabilities(
            name=name,
            instance=name,
            engine=HollowEngine.name,
            device=HollowEngine.device,
            threads=1,
            support=HollowEngine.support,
            numerics=HollowEngine.numerics,
            memory_bytes=_MEMORY_BYTES,
            speeds=Speeds(random.Random(number).uniform(1e11, 2e11), round_trip_seconds=0.5),
        )
        self._assignment = Assign("", {})
        self.control = context.socket(zmq.DEALER)
        self._data = context.socket(zmq.DEALER)
        for line in (self.control, self._data):
            line.connect(broker.endpoint)

    def beat(self) -> None:
        shards = tuple(ShardReport(epoch, spec, "ready") for epoch, spec in self._assignment.shards.items())
        send(self.control, Heartbeat(self._capabilities, shards))
        self.listen()

    def listen(self) -> None:
        for header, *_ in receive(self.control):
            if isinstance(message := decode_for_worker(header), Assign):
                if message.link != self._assignment.link:
                    send(self._data, Attach(message.link))
                self._assignment = message


def main(broker: Address, count: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 2 * count + 10)
    extras = [IdleWorker(context, broker, number) for number in range(count)]
    waiting = selectors.DefaultSelector()
    for extra in extras:
        waiting.register(int(extra.control.getsockopt(zmq.FD)), selectors.EVENT_READ, extra)
    due = time.monotonic()
    while True:
        for extra in extras:
            extra.beat()
            due += HEARTBEAT_SECONDS / count
            while (left := due - time.monotonic()) > 0:
                for key, _ in waiting.select(left):
                    key.data.listen()


if __name__ == "__main__":
    main(Address.parse(sys.argv[1]), int(sys.argv[2]))
