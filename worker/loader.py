"""From an assigned shard to a loaded one: its links to other ranks, its checkpoint, and the engine's work."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from shardctl.shared.net.transport import Dialer
from shardctl.shared.protocol.messages import Assign
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.core.shard import Shard
from shardctl.worker.core.slots import ShardSlot
from shardctl.worker.engines.base import Engine
from shardctl.worker.parallel.tcp_mesh import TcpMesh
from shardctl.worker.sampling import host_sampler
from shardctl.worker.weights.broker_origin import Relay
from shardctl.worker.weights.checkpoint import Checkpoint

_POLL_SECONDS = 0.01


def load_shard(
    engine: Engine, dialer: Dialer, wanted: Callable[[], Assign], slot: ShardSlot, on_progress: OnProgress
) -> Shard:
    """`wanted` gives the broker's latest word. Ranks meet first, so that no weights are fetched in vain."""
    spec = slot.spec
    relay = Relay(dialer, spec.model.source, lambda: on_progress(slot.progress or Progress("downloading", 0, 0)))
    with closing(relay), ExitStack() as unless_loaded:
        mesh = None
        if spec.ranks > 1:
            mesh = TcpMesh(dialer.address.own_host(), spec.rank, lambda: slot.epoch in wanted().shards)
            unless_loaded.callback(mesh.close)
            _meet(mesh, wanted, slot, lambda: on_progress(Progress("linking", 0, spec.ranks)))
        host_sampler.warm_up()  # on every stage, so that taking over the last one is quick
        shard = engine.load(spec, Checkpoint(spec.model.source, on_progress, relay), on_progress, mesh)
        unless_loaded.pop_all()
    return shard


def _meet(mesh: TcpMesh, wanted: Callable[[], Assign], slot: ShardSlot, while_waiting: Callable[[], None]) -> None:
    slot.announce(mesh.address)
    while (meeting := wanted().rendezvous.get(slot.epoch)) is None:
        while_waiting()
        time.sleep(_POLL_SECONDS)
    mesh.meet(meeting, while_waiting)
