"""The process that holds one rank's shard and its place in MLX's ring. Its arguments are a device and a socket."""

import json
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress

import mlx.core as mx

from shardctl.shared.errors import Failure, LinkError, ShardctlError
from shardctl.shared.protocol.progress import Progress
from shardctl.worker.engines.mlx.hardware import Hardware
from shardctl.worker.engines.mlx.ranks.channel import (
    Array,
    Call,
    Channel,
    Done,
    Failed,
    Fork,
    Forward,
    Free,
    Join,
    Load,
    Progressed,
    Refused,
    Truncate,
)
from shardctl.worker.engines.mlx.shard import MlxShard, load_shard
from shardctl.worker.weights.checkpoint import Checkpoint

JOIN_SECONDS = 20


def main(device: str, descriptor: str) -> None:
    threading.Thread(target=_exit_with_worker, daemon=True).start()
    channel = Channel[Call](socket.socket(fileno=int(descriptor)), Call)
    with suppress(ConnectionError):
        try:
            _serve(channel, Hardware(device))
        except ShardctlError as error:
            channel.send(Failed(Failure.of(error)))
        except RuntimeError as error:
            if "[ring]" not in str(error):
                raise
            channel.send(Failed(Failure.of(LinkError(f"MLX's ring broke: {error}."))))


def _serve(channel: Channel[Call], hardware: Hardware) -> None:
    def on_progress(progress: Progress) -> None:
        channel.send(Progressed(progress))

    channel.send(Done())
    join = channel.receive()
    assert isinstance(join, Join)
    ring = _join(join)
    channel.send(Done())
    load = channel.receive()
    assert isinstance(load, Load)
    shard = load_shard(load.spec, Checkpoint(load.spec.model.source, on_progress), hardware, on_progress, ring)
    channel.send(Done())
    while True:
        channel.send(_perform(channel.receive(), shard))


def _join(join: Join) -> mx.distributed.Group:
    """MLX waits for its neighbour for ever, and lets no other thread run meanwhile. An alarm ends the process."""
    with tempfile.TemporaryFile("w+") as hostfile:  # nameless, so that a killed process leaves nothing behind
        json.dump([[address] for address in join.addresses], hostfile)
        hostfile.seek(0)
        os.environ.update(MLX_HOSTFILE=f"/dev/fd/{hostfile.fileno()}", MLX_RANK=str(join.rank))
        signal.alarm(JOIN_SECONDS)
        try:
            return mx.distributed.init(strict=True, backend="ring")
        except RuntimeError as error:
            raise LinkError(
                f"Rank {join.rank} cannot join MLX's ring of {', '.join(join.addresses)}: {error}"
            ) from None
        finally:
            signal.alarm(0)


def _perform(call: Call, shard: MlxShard) -> Done | Refused:
    output = None
    try:
        match call:
            case Forward(spans, inputs, logit_rows):
                output = Array.of(shard.forward(spans, inputs.values(), logit_rows))
            case Fork(handle, parent, length):
                shard.fork(handle, parent, length)
            case Truncate(handle, length):
                shard.truncate(handle, length)
            case Free(handle):
                shard.free(handle)
    except ValueError as error:
        return Refused(str(error))
    return Done(shard.lengths(), output)


def _exit_with_worker() -> None:
    """The standard input closes however the worker ends, even while this process waits on the ring."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
