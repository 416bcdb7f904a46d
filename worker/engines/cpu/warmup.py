"""Compiles every kernel that any shard of a model needs, so that neither a step nor a new split waits for one."""

import numpy as np
from msgspec.structs import replace

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.jobs import PackedJob
from shardctl.worker.engines.cpu.model import CpuModel
from shardctl.worker.engines.cpu.simd.groups import GROUP
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.weights import MappedWeights, packing_phase
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights


def compile_kernels(spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
    """Kernels depend on formats and not on weights, so the ends and one layer of each kind call for them all."""
    model = replace(spec.model, context=1, kv_tokens=1)
    order = model.architecture.layer_list.order
    phases: list[Phase] = []
    first_of_each_kind = {order.index(kind) for kind in set(order)}
    starts = set(range(len(order))) - set(model.architecture.forbidden_cuts)
    for layer in {0, len(order) - 1} | first_of_each_kind:
        start = max(start for start in starts if start <= layer)
        phases += _phases_without_weights(replace(spec, model=model, start=start, end=layer + 1), checkpoint)
    distinct = {(phase.task, PackedJob(phase.job).kind): phase for phase in phases}

    total = len(distinct) + 1
    for done, phase in enumerate(distinct.values()):
        on_progress(Progress("compiling", done, total))
        Program([phase])
    on_progress(Progress("compiling", total - 1, total))
    ThreadPool(1).close()
    on_progress(Progress("compiling", total, total))


def _phases_without_weights(spec: ShardSpec, checkpoint: Checkpoint) -> list[Phase]:
    dtype = spec.model.dtype
    groups = shard_weights(spec, checkpoint)
    formats = {weight.format(dtype) for group in groups.values() for weight in group.values() if weight.is_matrix}
    panel = np.zeros((LANES, GROUP), np.float32)
    packings = [packing_phase(panel, format, threads=1)[0] for format in formats if isinstance(format, str)]
    weights = {name: MappedWeights(group, dtype, np.zeros(0, np.uint8)) for name, group in groups.items()}
    phases = CpuModel(spec, threads=1).phases(weights)
    return packings + [phase for phase in phases if isinstance(phase, Phase)]
