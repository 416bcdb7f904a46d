"""The engine, as a worker sees it."""

from shardctl.shared.errors import ModelError
from shardctl.shared.models.blocks import (
    Attention,
    Block,
    Experts,
    ExpertsBesideMlp,
    GatedDelta,
    LatentAttention,
    LayerEmbedding,
    Mlp,
)
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.core.communicator import Communicator
from shardctl.worker.engines.common.checks import check_layers
from shardctl.worker.engines.cpu import SUPPORT, benchmark
from shardctl.worker.engines.cpu.encoder.model import EncoderModel
from shardctl.worker.engines.cpu.encoder.shard import EncoderShard
from shardctl.worker.engines.cpu.model import CpuModel
from shardctl.worker.engines.cpu.shard import CpuShard, LoadedModel, compiled
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.layouts import GROUP
from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool
from shardctl.worker.engines.cpu.warmup import compile_kernels
from shardctl.worker.engines.cpu.weights import load_weights
from shardctl.worker.weights.checkpoint import Checkpoint


class CpuEngine:
    """The engine for processors: kernels that Numba compiles for this one, run on a pool of threads."""

    name = "cpu"
    device = "cpu"
    support = SUPPORT
    has_unencrypted_ranks = False
    numerics = 1
    memory_bytes: int | None = None

    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"An engine needs at least one thread, not {threads}.")
        self.threads = threads

    def measure(self) -> Speeds:
        return benchmark.measure(self.threads)

    def load(
        self, spec: ShardSpec, checkpoint: Checkpoint, on_progress: OnProgress, communicator: Communicator | None
    ) -> CpuShard | EncoderShard:
        check_layers(spec)
        is_encoder = spec.model.architecture.is_encoder
        if not is_encoder:
            _check_sizes(spec)
        compile_kernels(spec, checkpoint, on_progress)
        pool = ThreadPool(self.threads)
        try:
            if is_encoder:
                encoder = EncoderModel(spec, self.threads)
                program = Program(list(encoder.phases(load_weights(spec, checkpoint, pool, on_progress))))
                return EncoderShard(spec, encoder, program, pool)
            model = _allocate_model(spec, self.threads)
            weights = load_weights(spec, checkpoint, pool, on_progress)
            programs = list(compiled(model.phases(weights)))
        except BaseException:
            pool.close()
            raise
        return CpuShard(spec, LoadedModel(model, programs, weights), pool, communicator)


def _check_sizes(spec: ShardSpec) -> None:
    """The kernels of a decoder work in whole vectors and groups."""
    _check_multiple("hidden size", spec.model.architecture.hidden, GROUP)
    for layer in spec.layers.values():
        for block in layer.blocks:
            _check_block(block)


def _check_block(block: Block | None) -> None:
    match block:
        case Mlp():
            _check_multiple("MLP size", block.width, GROUP)
        case Experts():
            _check_multiple("MLP size", block.width, GROUP)
            _check_block(block.shared)
        case ExpertsBesideMlp():
            _check_block(block.mlp)
            _check_block(block.experts)
        case Attention():
            _check_multiple("head size", block.head_dim, LANES)
            _check_multiple("attention size", block.heads * block.head_dim, GROUP)
        case LatentAttention():
            _check_multiple("latent size", block.latent_dim, LANES)
            _check_multiple("query latent size", block.query_rank or 0, LANES)
            _check_multiple("value head size", block.value_dim, LANES)
        case GatedDelta():
            _check_multiple("linear key head size", block.key_dim, LANES)
            _check_multiple("linear value head size", block.value_dim, LANES)
            _check_multiple("linear attention size", block.value_heads * block.value_dim, GROUP)
        case LayerEmbedding():
            _check_multiple("per-layer embedding size", block.width, LANES)


def _check_multiple(name: str, size: int, multiple: int) -> None:
    if size % multiple:
        raise ModelError(f"The model's {name} is {size}, and the cpu engine needs a multiple of {multiple}.")


def _allocate_model(spec: ShardSpec, threads: int) -> CpuModel:
    try:
        return CpuModel(spec, threads)
    except (OSError, OverflowError, MemoryError):
        raise ModelError(f"There is not enough memory for a KV cache of {spec.model.kv_tokens} tokens.") from None
