"""The `mlx` engine: MLX's operations on Metal, CUDA or the processor. docs/mlx-engine.md is its manual."""

from shardctl.shared.models.adapter import ADAPTER
from shardctl.shared.models.architecture import delegated_kind
from shardctl.shared.models.families.delegated import Delegated
from shardctl.shared.models.support import Slicing, Support
from shardctl.shared.models.training import TRAINING
from shardctl.worker.engines.base import Device, Engine, importing
from shardctl.worker.engines.mlx.ggml_forms import AFFINE_BITS, GROUP

_DIVIDED = frozenset({"attention", "latent_attention", "gated_delta", "mlp", "experts", "experts_beside_mlp"})
_FEATURES = frozenset({"picture_rows", "pooling", ADAPTER, TRAINING})
SUPPORT = Support(
    blocks=_DIVIDED | _FEATURES | {"layer_embedding", *map(delegated_kind, Delegated.model_types)},
    encodings=frozenset({"f32", "f16", "bf16", "q8", "q4", "mlx-affine", "MXFP4", *AFFINE_BITS}),
    slicing=Slicing(blocks=_DIVIDED, whole_tables=True),
    # A float16 scale and bias for each group.
    encoding_sizes=tuple((name, bits / 8 + 4 / GROUP) for name, bits in AFFINE_BITS.items()),
)


def devices() -> list[Device]:
    with importing("mlx"):
        from shardctl.worker.engines.mlx.hardware import find_devices

    return list(find_devices())


def create(device: str, threads: int) -> Engine:
    """MLX has no setting for `threads`."""
    with importing("mlx"):
        from shardctl.worker.engines.mlx.engine import MlxEngine
        from shardctl.worker.engines.mlx.hardware import MlxDevice

    return MlxEngine(MlxDevice(device))
