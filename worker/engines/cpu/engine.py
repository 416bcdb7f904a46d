"""The engine and its shards, as a worker sees them. Kernels check nothing, so every argument is checked here."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import FAMILIES
from shardctl.shared.models.spec import BYTES_PER_WEIGHT, ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_step
from shardctl.worker.engines.cpu import benchmark
from shardctl.worker.engines.cpu.model import CpuModel, Phases
from shardctl.worker.engines.cpu.ranks import AllReduce, gather_logits
from shardctl.worker.engines.cpu.simd.groups import GROUP
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.warmup import compile_kernels
from shardctl.worker.engines.cpu.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


class CpuEngine:
    name = "cpu"
    device = "cpu"
    families: tuple[str, ...] = FAMILIES
    dtypes: tuple[ServedDtype, ...] = tuple(BYTES_PER_WEIGHT)
    rank_links: Literal["ours", "unencrypted"] | None = "ours"
    numerics = 1
    memory_bytes: int | None = None

    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"An engine needs at least one thread, not {threads}.")
        self.threads = threads

    def measure(self) -> Speeds:
        return benchmark.measure(self.threads)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, group: Communicator | None
    ) -> "CpuShard":
        layers = spec.model.architecture.layer_count
        if not 0 <= spec.start <= spec.end <= layers:
            raise ValueError(f"A model of {layers} layers has no layers {spec.start} to {spec.end}.")
        _check_sizes(spec.architecture)
        compile_kernels(spec, checkpoint, on_progress)
        pool = ThreadPool(self.threads)
        try:
            graph = _allocate_graph(spec, self.threads)
            parts = list(_compiled(graph.phases(load_weights(spec, checkpoint, pool, on_progress))))
        except BaseException:
            pool.close()
            raise
        return CpuShard(graph, parts, pool, group)


class CpuShard:
    """A step is one program, unless the shard is a rank: then it is cut wherever the ranks must meet."""

    def __init__(
        self, graph: CpuModel, parts: list[Program | AllReduce], pool: ThreadPool, group: Communicator | None
    ) -> None:
        self._loaded: tuple[CpuModel, list[Program | AllReduce]] | None = graph, parts
        self._pool = pool
        self._group = group
        self._vocabulary = graph.spec.slice.vocabulary

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        (graph, parts), group, own = self._parts(), self._group, self._vocabulary
        spec, rows = graph.spec, sum(span.count for span in spans)
        logit_rows = logit_rows if spec.is_last else ()
        check_step(spec, spans, inputs, logit_rows)
        graph.cache.extend(spans)
        graph.prepare_batch(spans, logit_rows)
        if group and spec.is_first:
            inputs = np.where((own.start <= inputs) & (inputs < own.stop), inputs - own.start, -1)
        (graph.tokens if spec.is_first else graph.hidden.data).array[:rows] = inputs
        for part in parts:
            if isinstance(part, Program):
                self._pool.run(part)
            elif group:
                part.run(group, rows)
        if not spec.is_last:
            return graph.hidden.data.array[:rows]
        logits = np.ascontiguousarray(graph.logits.data.array[: len(logit_rows), : len(own)])
        return gather_logits(group, logits) if group and len(logit_rows) else logits

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._parts()[0].cache.fork(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._parts()[0].cache.truncate(handle, length)

    def free(self, handle: int) -> None:
        self._parts()[0].cache.free(handle)

    def lengths(self) -> dict[int, int]:
        return dict(self._parts()[0].cache.lengths)

    def close(self) -> None:
        self._pool.close()
        self._loaded = None
        if self._group:
            self._group.close()

    def _parts(self) -> tuple[CpuModel, list[Program | AllReduce]]:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded


def _compiled(phases: Phases) -> Iterator[Program | AllReduce]:
    run: list[Phase] = []
    for phase in phases:
        if isinstance(phase, Phase):
            run.append(phase)
        else:
            yield from (Program(run), phase)
            run = []
    yield Program(run)


def _check_sizes(a: Architecture) -> None:
    needs = (
        ("hidden size", a.hidden, GROUP),
        ("MLP size", a.mlp, GROUP),
        ("head size", a.head_dim, LANES),
        ("attention size", a.heads * a.head_dim, GROUP),
    )
    for name, size, multiple in needs:
        if size % multiple:
            raise ModelError(f"The model's {name} is {size}, and the cpu engine needs a multiple of {multiple}.")


def _allocate_graph(spec: ShardSpec, threads: int) -> CpuModel:
    try:
        return CpuModel(spec, threads)
    except (OSError, OverflowError, MemoryError):
        raise ModelError(f"There is not enough memory for a KV cache of {spec.model.kv_tokens} tokens.") from None
