"""The `cpu` engine: Numba kernels over explicit vectors. docs/cpu-engine.md is its manual."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardctl.worker.engines.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]


def __getattr__(name: str) -> Any:
    """Import the engine on first use, because the sampler needs only the vocabulary."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardctl.worker.engines.cpu.engine import CpuEngine

    return CpuEngine
