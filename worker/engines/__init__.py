"""The engines. Each is imported only when it is chosen."""

from shardctl.shared.errors import InvalidRequestError
from shardctl.worker.engines.base import Engine


def create_engine(name: str, device: str | None, threads: int) -> Engine:
    if name not in ("auto", "cpu"):
        raise InvalidRequestError(f"There is no engine {name!r}. Choose auto or cpu.")
    if device not in (None, "cpu"):
        raise InvalidRequestError(f"The cpu engine cannot use the device {device!r}. Leave out --device.")
    from shardctl.worker.engines.cpu import CpuEngine

    return CpuEngine(threads)
