"""The ranks of one stage, on threads of this process, joined by real links."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.messages import Rendezvous
from shardctl.worker.engines import create_engine
from shardctl.worker.parallel.tcp_mesh import TcpMesh
from shardctl.worker.weights.checkpoint import Checkpoint


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def linked(ranks, is_wanted=lambda: True):
    meshes = [TcpMesh("127.0.0.1", rank, is_wanted) for rank in range(ranks)]
    meeting = Rendezvous(tuple(mesh.address for mesh in meshes), secrets.token_bytes(32))
    at_once(lambda mesh: mesh.connect(meeting, lambda: None), meshes)
    return meshes


class Ranks:
    """Stands in for one shard."""

    def __init__(self, model, start, end, ranks, engine="cpu", threads=1):
        meshes = linked(ranks)

        def load(rank):
            spec = ShardSpec(model, start, end, rank, ranks, whole_tables=engine == "mlx")
            checkpoint = Checkpoint(model.source, lambda _: None)
            return create_engine(engine, None, threads).load(spec, checkpoint, lambda _: None, meshes[rank])

        self.shards = at_once(load, range(ranks))

    def __getattr__(self, method):
        return lambda *arguments: at_once(lambda shard: getattr(shard, method)(*arguments), self.shards)[0]
