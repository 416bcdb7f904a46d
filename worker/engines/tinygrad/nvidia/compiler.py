"""NVRTC as tinygrad's compiler. tinygrad's own looks only in a toolkit, and makes PTX that older drivers refuse."""

from tinygrad.device import Compiler

from shardctl.worker.engines.tinygrad.nvidia import nvrtc


class NvrtcCompiler(Compiler):  # type: ignore[misc]
    """For one kind of card. What it compiles is cached by NVRTC's version and that kind."""

    def __init__(self, architecture: str, **_: object) -> None:
        self._nvrtc = nvrtc.load()
        self._capability = int(architecture.removeprefix("sm_"))
        major, minor = self._nvrtc.version
        super().__init__(f"nvrtc_{major}_{minor}_{architecture}")

    def compile(self, source: str) -> bytes:
        return self._nvrtc.compile(source, self._capability)
