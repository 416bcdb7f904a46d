"""The `cpu` engine: Numba kernels over explicit vectors. docs/cpu-engine.md is its manual."""

from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.adapter import ADAPTER
from shardctl.shared.models.support import Slicing, Support
from shardctl.shared.models.training import TRAINING
from shardctl.worker.engines.base import Device, Engine

_DIVIDED = frozenset({"attention", "latent_attention", "gated_delta", "mlp", "experts", "experts_beside_mlp"})
_UNDIVIDED = frozenset({"layer_embedding", "encoder_attention", "encoder_mlp"})
SUPPORT = Support(
    blocks=_DIVIDED | _UNDIVIDED | {"picture_rows", "pooling", ADAPTER, TRAINING},
    encodings=frozenset({"f32", "f16", "bf16", "q8", "q4", "mlx-affine", *BLOCK_TYPES}),
    slicing=Slicing(blocks=_DIVIDED),
)


def devices() -> list[Device]:
    from shardctl.worker.engines.cpu.simd import target

    return [Device("cpu", "cpu", target.describe())]


def create(device: str, threads: int) -> Engine:
    if device.lower() != "cpu":
        raise InvalidRequestError(f"The cpu engine cannot use the device {device!r}. Leave out --device.")
    from shardctl.worker.engines.cpu.engine import CpuEngine  # importing the sampler must not import all kernels

    return CpuEngine(threads)
