"""Compiles every kernel that any shard of a model needs, so that neither a step nor a new split waits for one."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from shardctl.shared.checkpoint.encodings.base import Format
from shardctl.shared.models.dtypes import is_dtype
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.cpu.adapter import LowRankPanels
from shardctl.worker.engines.cpu.encoder.model import EncoderModel
from shardctl.worker.engines.cpu.jobs import PackedJob
from shardctl.worker.engines.cpu.model import CpuModel
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.weights import MappedWeights, packing_phase
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import WeightGroup, shard_weights
from shardctl.worker.weights.lora import LowRank


def compile_kernels(spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
    """Kernels depend on formats and not on weights, so the ends and one layer of each kind call for them all."""
    model = replace(spec.model, context=1, kv_tokens=1)
    phases: list[Phase] = []
    count = model.architecture.layer_count
    starts = set(range(count)) - set(model.architecture.forbidden_cuts)
    for layer in {0, count - 1} | _one_layer_of_each_kind(replace(spec, start=0, end=count), checkpoint):
        start = max(start for start in starts if start <= layer)
        phases += _phases_without_weights(replace(spec, model=model, start=start, end=layer + 1), checkpoint)
    compile_phases(phases, on_progress)


def compile_phases(phases: Iterable[Phase], on_progress: OnProgress) -> None:
    """Their kernels, and those of the thread pool."""
    distinct = {(phase.task, PackedJob(phase.job).kind): phase for phase in phases}

    total = len(distinct) + 1
    for done, phase in enumerate(distinct.values()):
        on_progress(Progress("compiling", done, total))
        Program([phase])
    on_progress(Progress("compiling", total - 1, total))
    ThreadPool(1).close()
    on_progress(Progress("compiling", total, total))


def _one_layer_of_each_kind(whole: ShardSpec, checkpoint: Checkpoint) -> set[int]:
    """In a model that is served as stored, layers of the same shape may still differ in their formats."""
    dtype = whole.model.dtype
    groups = {} if is_dtype(dtype) else shard_weights(whole, checkpoint)
    first_layers: dict[tuple[int, tuple[Format, ...]], int] = {}
    for index, shape in enumerate(whole.model.architecture.layer_list.order):
        first_layers.setdefault((shape, _formats(groups.get(f"layer-{index}", {}), dtype)), index)
    return set(first_layers.values())


def _formats(group: WeightGroup, dtype: str) -> tuple[Format, ...]:
    matrices = [weight for weight in group.values() if weight.is_matrix]
    return tuple(part.format(dtype) for matrix in matrices for part in matrix.split(dtype))


def _phases_without_weights(spec: ShardSpec, checkpoint: Checkpoint) -> list[Phase]:
    dtype = spec.model.dtype
    groups = shard_weights(spec, checkpoint)
    formats = {format for group in groups.values() for format in _formats(group, dtype)}
    panel = np.zeros((LANES, GROUP), np.float32)
    packings = [packing_phase(panel, format, threads=1)[0] for format in formats if isinstance(format, str)]
    stand_in = LowRankPanels.of(LowRank(panel, panel))
    weights = {}
    for name, group in groups.items():
        low_rank = dict.fromkeys(group, stand_in) if spec.model.adapter else {}
        weights[name] = MappedWeights(group, dtype, np.zeros(0, np.uint8), low_rank)
    forward_pass = EncoderModel if spec.model.architecture.is_encoder else CpuModel
    phases = forward_pass(spec, threads=1).phases(weights)
    return packings + [phase for phase in phases if isinstance(phase, Phase)]
