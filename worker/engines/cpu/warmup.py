"""Compiles every kernel that any shard of a model needs, so that neither a step nor a new split waits for one."""

import numpy as np
from msgspec.structs import replace

from shardctl.shared.model import Model, ShardSpec
from shardctl.shared.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.graph import Graph
from shardctl.worker.engines.cpu.simd.groups import GROUP
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.team import Program, Team
from shardctl.worker.engines.cpu.weights import MappedFile, packing_phase, shard_files

_ROOM_FOR_ANY_FILE = 1 << 16


def compile_kernels(model: Model, on_progress: OnProgress) -> None:
    """Kernels depend on the dtype and not on sizes, so a whole model in miniature calls for the same ones."""
    sizes = dict.fromkeys(("hidden", "head_dim", "mlp", "vocabulary"), GROUP)
    architecture = replace(model.architecture, layers=1, heads=1, kv_heads=1, **sizes)
    miniature = ShardSpec(replace(model, architecture=architecture, context=1, kv_tokens=1), 0, 1)
    blank = np.zeros(_ROOM_FOR_ANY_FILE, np.uint8)
    weights = {name: MappedFile(file, model.dtype, blank) for name, file in shard_files(miniature).items()}
    packing, _ = packing_phase(np.zeros((LANES, GROUP), np.float32), model.dtype, threads=1)
    phases = {phase.task: phase for phase in (packing, *Graph(miniature, threads=1).phases(weights))}

    total = len(phases) + 1
    for done, phase in enumerate(phases.values()):
        on_progress(Progress("compiling", done, total))
        Program([phase])
    on_progress(Progress("compiling", total - 1, total))
    Team(1).close()
    on_progress(Progress("compiling", total, total))
