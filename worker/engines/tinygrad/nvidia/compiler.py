"""NVRTC as tinygrad's compiler. tinygrad's own looks only in a toolkit, and makes PTX that older drivers refuse."""

from tinygrad.device import Compiler

from shardctl.shared.errors import WorkerError
from shardctl.worker.engines.tinygrad.nvidia import nvrtc

_OLDEST_FOR_THE_WHEEL = 50


class NvrtcCompiler(Compiler):  # type: ignore[misc]
    """For one kind of card. What it compiles is cached by NVRTC's version and that kind."""

    def __init__(self, architecture: str, **_: object) -> None:
        self._nvrtc = nvrtc.load()
        self._capability = int(architecture.removeprefix("sm_"))
        major, minor = self._nvrtc.version
        oldest = self._nvrtc.capabilities[0]
        if self._capability < oldest:
            remedy = nvrtc.INSTALL if self._capability >= _OLDEST_FOR_THE_WHEEL else "Use --engine cpu."
            raise WorkerError(
                f"The card is too old: it has compute capability {self._capability / 10}, and NVRTC {major}.{minor} "
                f"compiles for {oldest / 10} and later. {remedy}"
            )
        super().__init__(f"nvrtc_{major}_{minor}_{architecture}")

    def compile(self, source: str) -> bytes:
        return self._nvrtc.compile(source, self._capability)
