"""The `mlx` engine: mlx-lm's model classes on Metal, CUDA or the processor. docs/mlx-engine.md is its manual."""

from shardctl.shared.errors import WorkerError
from shardctl.worker.engines.base import Device, Engine
from shardctl.worker.engines.mlx.hardware import Hardware, find_devices


def devices() -> list[Device]:
    return list(find_devices())


def create(device: str, threads: int) -> Engine:
    """MLX has no setting for `threads`."""
    hardware = Hardware(device)
    try:
        from shardctl.worker.engines.mlx.engine import MlxEngine  # mlx-lm takes seconds to import
    except ImportError as error:
        raise WorkerError(
            f"mlx-lm cannot be loaded: {error}. In shardctl's folder, run: pip install '.[mlx]'"
        ) from None
    return MlxEngine(hardware)
