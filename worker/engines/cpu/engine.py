"""The engine and its shards, as a worker sees them. Kernels check nothing, so every argument is checked here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.architecture import Architecture
from shardctl.shared.config import FAMILIES
from shardctl.shared.errors import ModelError
from shardctl.shared.model import BYTES_PER_WEIGHT, ServedDtype, ShardSpec
from shardctl.shared.progress import OnProgress
from shardctl.shared.steps import Span
from shardctl.worker.engines.checks import check_step
from shardctl.worker.engines.cpu.graph import Graph
from shardctl.worker.engines.cpu.simd.groups import GROUP
from shardctl.worker.engines.cpu.simd.words import LANES
from shardctl.worker.engines.cpu.team import Program, Team
from shardctl.worker.engines.cpu.warmup import compile_kernels
from shardctl.worker.engines.cpu.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


class CpuEngine:
    name = "cpu"
    device = "cpu"
    families: tuple[str, ...] = FAMILIES
    dtypes: tuple[ServedDtype, ...] = tuple(BYTES_PER_WEIGHT)
    numerics = 1
    memory_bytes: int | None = None

    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"An engine needs at least one thread, not {threads}.")
        self.threads = threads

    def load(self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> "CpuShard":
        a = spec.model.architecture
        if not 0 <= spec.start <= spec.end <= a.layers:
            raise ValueError(f"A model of {a.layers} layers has no layers {spec.start} to {spec.end}.")
        _check_sizes(a)
        compile_kernels(spec.model, checkpoint, on_progress)
        team = Team(self.threads)
        try:
            graph = _allocate_graph(spec, self.threads)
            program = Program(list(graph.phases(load_weights(spec, checkpoint, team, on_progress))))
        except BaseException:
            team.close()
            raise
        return CpuShard(graph, program, team)


class CpuShard:
    def __init__(self, graph: Graph, program: Program, team: Team) -> None:
        self._loaded: tuple[Graph, Program] | None = graph, program
        self._team = team

    def forward(self, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> NDArray[np.float32]:
        graph, program = self._parts()
        spec, rows = graph.spec, sum(span.count for span in spans)
        logit_rows = logit_rows if spec.is_last else ()
        check_step(spec, spans, inputs, logit_rows)
        graph.cache.extend(spans)
        graph.aim_at(spans, logit_rows)
        (graph.tokens if spec.is_first else graph.hidden.data).array[:rows] = inputs
        self._team.run(program)
        if spec.is_last:
            return np.ascontiguousarray(
                graph.logits.data.array[: len(logit_rows), : spec.model.architecture.vocabulary]
            )
        return graph.hidden.data.array[:rows]

    def fork(self, handle: int, parent: int, length: int) -> None:
        self._parts()[0].cache.fork(handle, parent, length)

    def truncate(self, handle: int, length: int) -> None:
        self._parts()[0].cache.truncate(handle, length)

    def free(self, handle: int) -> None:
        self._parts()[0].cache.free(handle)

    def lengths(self) -> dict[int, int]:
        return dict(self._parts()[0].cache.lengths)

    def close(self) -> None:
        self._team.close()
        self._loaded = None

    def _parts(self) -> tuple[Graph, Program]:
        if self._loaded is None:
            raise ValueError("The shard is closed.")
        return self._loaded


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


def _allocate_graph(spec: ShardSpec, threads: int) -> Graph:
    try:
        return Graph(spec, threads)
    except (OSError, OverflowError, MemoryError):
        raise ModelError(f"There is not enough memory for a KV cache of {spec.model.kv_tokens} tokens.") from None
