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
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.steps import DropSnapshot, Fork, Free, Snapshot, Truncate
from shardctl.worker.core.shard import StepInputs
from shardctl.worker.core.stage import apply_operation
from shardctl.worker.engines.common.pictures import PictureInputs
from shardctl.worker.engines.mlx.hardware import MlxDevice
from shardctl.worker.engines.mlx.ranks.channel import (
    Call,
    CallDone,
    CallFailed,
    CallProgress,
    CallRefused,
    Channel,
    ForwardCall,
    JoinCall,
    LoadCall,
    SampleCall,
    WireArray,
)
from shardctl.worker.engines.mlx.shard import MlxShard, load_shard
from shardctl.worker.weights.checkpoint import Checkpoint

JOIN_SECONDS = 20


def main(device: str, descriptor: str) -> None:
    threading.Thread(target=_exit_with_worker, daemon=True).start()
    channel = Channel[Call](socket.socket(fileno=int(descriptor)), Call)
    with suppress(ConnectionError):
        try:
            _serve(channel, MlxDevice(device))
        except ShardctlError as error:
            channel.send(CallFailed(Failure.of(error)))
        except RuntimeError as error:
            if "[ring]" not in str(error):
                raise
            channel.send(CallFailed(Failure.of(LinkError(f"MLX's ring broke: {error}."))))


def _serve(channel: Channel[Call], device: MlxDevice) -> None:
    def on_progress(progress: Progress) -> None:
        channel.send(CallProgress(progress))

    channel.send(CallDone())
    join = channel.receive()
    assert isinstance(join, JoinCall)
    ring = _join(join)
    channel.send(CallDone())
    load = channel.receive()
    assert isinstance(load, LoadCall)
    checkpoint = Checkpoint(load.spec.model.source, on_progress)
    shard = load_shard(load.spec, checkpoint, device, on_progress, ring)
    channel.send(CallDone())
    while True:
        channel.send(_perform(channel.receive(), shard))


def _join(join: JoinCall) -> mx.distributed.Group:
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


def _perform(call: Call, shard: MlxShard) -> CallDone | CallRefused:
    output = None
    samples = []
    try:
        match call:
            case ForwardCall(spans, inputs, logit_rows, tokens, tile_rows, rope_positions):
                ids = tokens.values() if tokens else None
                pictures = PictureInputs(tile_rows, rope_positions.values() if rope_positions else None)
                output = WireArray.of(shard.forward(spans, inputs.values(), logit_rows, ids, pictures))
            case SampleCall():
                samples = list(shard.step(_step_inputs(call, shard.spec)).samples)
            case Fork() | Truncate() | Free() | Snapshot() | DropSnapshot():
                apply_operation(call, shard)
    except ValueError as error:
        return CallRefused(str(error))
    return CallDone(shard.lengths(), output, samples)


def _step_inputs(call: SampleCall, spec: ShardSpec) -> StepInputs:
    forward = call.forward
    assert forward.tokens
    return StepInputs(
        spans=forward.spans,
        tokens=forward.tokens.values(),
        hidden=None if spec.is_first else forward.inputs.values(),
        sample_tasks=call.tasks,
        tile_rows=forward.tile_rows,
        rope_positions=forward.rope_positions.values() if forward.rope_positions else None,
    )


def _exit_with_worker() -> None:
    """The standard input closes however the worker ends, even while this process waits on the ring."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
