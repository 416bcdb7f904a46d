"""From an assigned shard to a loaded one: its links to other ranks, its checkpoint, and the engine's work."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from shardctl.shared.net.transport import Dialer
from shardctl.shared.protocol.messages import Assign
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.core.shard import Shard
from shardctl.worker.core.slots import Holding
from shardctl.worker.engines.base import Engine
from shardctl.worker.parallel.tcp_mesh import Mesh
from shardctl.worker.sampling import host_sampler
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.relay import Relay

_POLL_SECONDS = 0.01


def load_shard(
    engine: Engine, dialer: Dialer, wanted: Callable[[], Assign], holding: Holding, on_progress: OnProgress
) -> Shard:
    """`wanted` gives the broker's latest word. Ranks meet first, so that no weights are fetched in vain."""
    spec = holding.spec
    relay = Relay(dialer, spec.model.source, lambda: on_progress(holding.progress or Progress("downloading", 0, 0)))
    with closing(relay), ExitStack() as unless_loaded:
        mesh = None
        if spec.ranks > 1:
            mesh = Mesh(dialer.address.own_host(), spec.rank, lambda: holding.epoch in wanted().shards)
            unless_loaded.callback(mesh.close)
            _meet(mesh, wanted, holding, lambda: on_progress(Progress("linking", 0, spec.ranks)))
        host_sampler.warm_up()  # on every stage, so that taking over the last one is quick
        shard = engine.load(spec, Checkpoint(spec.model.source, on_progress, relay), on_progress, mesh)
        unless_loaded.pop_all()
    return shard


def _meet(mesh: Mesh, wanted: Callable[[], Assign], holding: Holding, while_waiting: Callable[[], None]) -> None:
    holding.address = mesh.address
    while (meeting := wanted().meetings.get(holding.epoch)) is None:
        while_waiting()
        time.sleep(_POLL_SECONDS)
    mesh.meet(meeting, while_waiting)
