"""A tensor-parallel rank, as its worker sees it.

MLX forms one ring in the life of a process and cannot mend it, so each rank's shard lives in a process of its own.
"""

import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.errors import LinkError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.shared.protocol.steps import DropSnapshot, Fork, Free, Snapshot, Span, Truncate
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.core.shard import StepInputs, StepOutputs
from shardctl.worker.engines.common.pictures import NO_PICTURES, PictureInputs
from shardctl.worker.engines.common.shard import HostSampledShard, Tokens
from shardctl.worker.engines.mlx import SUPPORT
from shardctl.worker.engines.mlx.ranks import rank_process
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
    Reply,
    SampleCall,
)
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights, tensors_of
from shardctl.worker.weights.lora import adapter_tensors

_POLL_SECONDS = 0.05


def load_rank(
    spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress, communicator: Communicator
) -> "RankProxy":
    """The ring comes first, so that nothing is downloaded for ranks that cannot reach each other."""
    _check_sliceable(spec)
    on_progress(Progress("linking", 0, 0))
    rank = RankProxy(spec, device, communicator, on_progress)
    try:
        rank.join_ring()
        rank.load(checkpoint)
    except BaseException:
        rank.close()
        raise
    return rank


def _check_sliceable(spec: ShardSpec) -> None:
    """A LinkError makes the broker use a pipeline."""
    architecture = spec.model.architecture
    assert SUPPORT.slicing
    if not SUPPORT.slicing.allows(architecture, spec.ranks):
        undivided = ", ".join(sorted(architecture.block_kinds - SUPPORT.slicing.blocks))
        reason = (
            f"it does not divide {undivided}" if undivided else f"it divides among {architecture.max_ranks} at most"
        )
        raise LinkError(f"The mlx engine cannot slice this {architecture.family} among {spec.ranks} ranks: {reason}.")


class RankProxy(HostSampledShard):
    """A `Shard` that passes every call on to its process, which also samples."""

    samples_on_host = False

    def __init__(self, spec: ShardSpec, device: str, communicator: Communicator, on_progress: OnProgress) -> None:
        super().__init__(spec)
        self._communicator = communicator
        self._on_progress = on_progress
        self._lengths: dict[int, int] = {}
        ours, theirs = socket.socketpair()
        ours.settimeout(_POLL_SECONDS)
        self._channel = Channel[Reply](ours, Reply, communicator.check)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", rank_process.__name__, device, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker
            )

    def join_ring(self) -> None:
        """Ranks tell their ports only once their processes have started, since MLX soon gives up calling."""
        self._call(None)  # until the process has started
        hosts = self._communicator.hosts
        rank = self.spec.rank
        ports = self._communicator.exchange(_free_port(hosts[rank]).to_bytes(2))
        addresses = [f"{host}:{int.from_bytes(port)}" for host, port in zip(hosts, ports, strict=True)]
        self._call(JoinCall(rank, addresses))

    def load(self, checkpoint: Checkpoint) -> None:
        """The worker fetches, because only it can ask the broker."""
        checkpoint.fetch(tensors_of(shard_weights(self.spec, checkpoint)))
        if source := self.spec.model.adapter_source:
            adapter = checkpoint.open_adapter(source, self._on_progress)
            adapter.fetch(adapter_tensors(self.spec, adapter.manifest))
        self._communicator.exchange(b"")  # waiting for a slow download on the ring would keep a core spinning
        self._call(LoadCall(self.spec))

    def step(self, inputs: StepInputs) -> StepOutputs:
        if not (self.spec.has_head and inputs.sample_tasks) or inputs.pool_requests:
            return super().step(inputs)
        rows = inputs.tokens if inputs.hidden is None else inputs.hidden
        pictures = PictureInputs(inputs.tile_rows, inputs.rope_positions)
        forward = ForwardCall.of(inputs.spans, rows, (), inputs.tokens, pictures)
        return StepOutputs(samples=self._call(SampleCall(forward, list(inputs.sample_tasks))).samples)

    def forward(
        self,
        spans: Sequence[Span],
        inputs: NDArray[Any],
        logit_rows: Sequence[int],
        tokens: Tokens | None = None,
        pictures: PictureInputs = NO_PICTURES,
    ) -> NDArray[np.float32]:
        output = self._call(ForwardCall.of(spans, inputs, logit_rows, tokens, pictures)).output
        assert output
        return output.values()

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._call(Fork(handle, parent, length))

    def truncate(self, handle: int, length: int) -> None:
        self._call(Truncate(handle, length))

    def free(self, handle: int) -> None:
        self._call(Free(handle))

    def snapshot(self, handle: int, length: int) -> None:
        self._call(Snapshot(handle, length))

    def drop_snapshot(self, handle: int, length: int) -> None:
        self._call(DropSnapshot(handle, length))

    def lengths(self) -> dict[int, int]:
        return dict(self._lengths)

    def close(self) -> None:
        self._kill()
        self._communicator.close()

    def _call(self, call: Call | None) -> CallDone:
        """Without a call, wait for the reply that the process gives to being started."""
        try:
            reply = self._reply_to(call)
        except BaseException:
            self._kill()  # which tells the other ranks too, by breaking their ring
            raise
        if isinstance(reply, CallRefused):
            raise ValueError(reply.reason)
        self._lengths = reply.lengths
        return reply

    def _reply_to(self, call: Call | None) -> CallDone | CallRefused:
        try:
            if call:
                self._channel.send(call)
            while isinstance(reply := self._channel.receive(), CallProgress):
                self._on_progress(reply.progress)
        except OSError:
            raise LinkError(f"The MLX process of rank {self.spec.rank} {self._describe_exit()}.") from None
        if isinstance(reply, CallFailed):
            raise reply.failure.error()
        return reply

    def _describe_exit(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        match self._process.returncode:
            case None:
                return "closed its socket"
            case code if code == -signal.SIGALRM:
                return (
                    f"could not form a ring with {', '.join(self._communicator.hosts)} in {rank_process.JOIN_SECONDS} s"
                )
            case code if code < 0:
                return f"was killed by signal {-code}"
            case code:
                return f"exited with status {code}"

    def _kill(self) -> None:
        with self._process:  # closes its pipe, and waits
            self._process.kill()
        self._channel.close()


def _free_port(host: str) -> int:
    """MLX binds it a moment later, as it cannot be handed a socket."""
    try:
        with socket.create_server((host, 0)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise LinkError(f"MLX's ring cannot listen on {host}: {error.strerror}. It needs an IPv4 address.") from None
