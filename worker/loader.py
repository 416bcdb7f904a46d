"""From an assigned shard to a loaded one: its links to other ranks, its checkpoint, and the engine's work."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from shardctl.shared.net.transport import Dialer
from shardctl.shared.protocol.messages import Assign
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.core.shard import LoadedShard
from shardctl.worker.core.slots import ShardSlot
from shardctl.worker.engines.base import Engine
from shardctl.worker.engines.cpu.vision import load_tower
from shardctl.worker.parallel.tcp_mesh import TcpMesh
from shardctl.worker.training.backprop import TrainableShard
from shardctl.worker.training.stage_trainer import StageTrainer
from shardctl.worker.weights.broker_origin import BrokerOrigin
from shardctl.worker.weights.checkpoint import Checkpoint

_POLL_SECONDS = 0.01


def load_shard(
    engine: Engine,
    threads: int,
    dialer: Dialer,
    assignment: Callable[[], Assign],
    slot: ShardSlot,
    on_progress: OnProgress,
) -> LoadedShard:
    """`assignment` returns the broker's latest. Ranks connect first, so that no weights are fetched in vain."""
    spec = slot.spec

    def repeat_progress() -> None:
        on_progress(slot.progress or Progress("downloading", 0, 0))

    with ExitStack() as links, ExitStack() as on_failure:
        sources = filter(None, (spec.model.source, spec.model.adapter_source))
        origins = [links.enter_context(closing(BrokerOrigin(dialer, source, repeat_progress))) for source in sources]
        mesh = None
        if spec.ranks > 1:
            mesh = TcpMesh(dialer.address.own_host(), spec.rank, is_wanted=lambda: slot.epoch in assignment().shards)
            on_failure.callback(mesh.close)
            _connect_ranks(mesh, assignment, slot, lambda: on_progress(Progress("linking", 0, spec.ranks)))
        checkpoint = Checkpoint(spec.model.source, on_progress, *origins)
        tower = None
        if spec.tower:
            tower = load_tower(spec, checkpoint, threads, on_progress)
            on_failure.callback(tower.close)
        shard = engine.load(spec, checkpoint, on_progress, mesh)
        on_failure.callback(shard.close)
        if getattr(shard, "samples_on_host", True):
            _warm_up_host_sampler()
        on_failure.pop_all()
    start_trainer = None
    if isinstance(shard, TrainableShard):
        start_trainer = partial(StageTrainer, shard, spec, checkpoint.manifest)
    return LoadedShard(shard, tower, start_trainer)


def _warm_up_host_sampler() -> None:
    """On every stage, so that taking over the last one is quick."""
    from shardctl.worker.sampling import host_sampler  # late, since it loads Numba

    host_sampler.warm_up()


def _connect_ranks(
    mesh: TcpMesh, assignment: Callable[[], Assign], slot: ShardSlot, while_waiting: Callable[[], None]
) -> None:
    """The broker sends the rendezvous once every rank has announced its address."""
    slot.announce(mesh.address)
    while (rendezvous := assignment().rendezvous.get(slot.epoch)) is None:
        while_waiting()
        time.sleep(_POLL_SECONDS)
    mesh.connect(rendezvous, while_waiting)
