"""The `mlx` engine: mlx-lm's model classes on Metal, CUDA or the processor. docs/mlx-engine.md is its manual."""

from shardctl.shared.models.architecture import delegated_kind
from shardctl.shared.models.families.delegated import Delegated
from shardctl.shared.models.support import Slicing, Support
from shardctl.worker.engines.base import Device, Engine, importing

SUPPORT = Support(
    blocks=frozenset({"attention", "mlp", "experts", *map(delegated_kind, Delegated.model_types)}),
    encodings=frozenset({"f32", "f16", "bf16", "q8", "q4", "mlx-affine"}),
    slicing=Slicing(blocks=frozenset({"attention", "mlp"}), only_evenly=True, whole_tables=True),
)


def devices() -> list[Device]:
    with importing("mlx"):
        from shardctl.worker.engines.mlx.hardware import find_devices

    return list(find_devices())


def create(device: str, threads: int) -> Engine:
    """MLX has no setting for `threads`."""
    with importing("mlx"):
        from shardctl.worker.engines.mlx.hardware import MlxDevice

    mlx_device = MlxDevice(device)  # first, since mlx-lm takes seconds to import
    with importing("mlx"):
        from shardctl.worker.engines.mlx.engine import MlxEngine

    return MlxEngine(mlx_device)
