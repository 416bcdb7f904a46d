"""The `tinygrad` engine, for GPUs. docs/tinygrad-engine.md is its manual."""

import shutil

from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.errors import WorkerError
from shardctl.shared.models.adapter import ADAPTER
from shardctl.shared.models.support import Limits, Support
from shardctl.worker.engines.base import Device, Engine, importing
from shardctl.worker.engines.tinygrad.gpus import find_gpus

_MIXERS = {"attention", "latent_attention", "gated_delta"}
_FEED_FORWARDS = {"mlp", "experts", "experts_beside_mlp"}
SUPPORT = Support(
    blocks=frozenset({*_MIXERS, *_FEED_FORWARDS, "layer_embedding", "picture_rows", "pooling", ADAPTER}),
    encodings=frozenset({"f32", "f16", "bf16", "q8", "q4", "mlx-affine", *BLOCK_TYPES}),
    limits=Limits(step_tokens=512),  # tensor cores need that many rows for each reading of the weights
)


def devices() -> list[Device]:
    """Found without tinygrad, whose own search can take a GPU away from its driver."""
    found = [
        Device("tinygrad", gpu.name, gpu.description, is_accelerator=True, has_own_memory=gpu.free_bytes is not None)
        for gpu in find_gpus()
    ]
    if shutil.which("clang"):
        found.append(Device("tinygrad", "CPU", "this processor, on one thread"))
    if not found:
        raise WorkerError(
            "The tinygrad engine found no GPU, and no clang to compile for the processor. "
            "Install the GPU's driver or clang, or name another back end, as in --device CL."
        )
    return found


def create(device: str, threads: int) -> Engine:
    """`threads` has no effect, since tinygrad runs a CPU kernel on the thread that launches it."""
    with importing("tinygrad"):  # listing devices must not import it
        from shardctl.worker.engines.tinygrad.engine import TinygradEngine

    return TinygradEngine(device)
