"""llama.cpp for a machine with no network: its source cut down to a few MB, and a build of its two benchmarks."""

import os
import shlex
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.programs import BenchmarkError, made, run

_PROGRAMS = ("llama-bench", "llama-batched-bench")
_NEEDED = ("CMakeLists.txt", "LICENSE", "cmake", "common", "ggml", "include", "licenses", "src", "tools", "vendor")
_BACK_ENDS = ("ggml-cpu", "ggml-cuda")
_OFF = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_UI", "BUILD_APP", "OPENSSL")


def pack_source(archive: Path) -> None:
    def without_other_back_ends(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = Path(member.name)
        is_back_end = member.isdir() and path.parent == Path("ggml/src")
        return None if is_back_end and path.name not in _BACK_ENDS else member

    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:xz") as packed:
        run(Path(__file__).parents[1] / "build-llama-cpp", folder, "--source-only")
        for name in _NEEDED:
            packed.add(Path(folder, "source", name), name, filter=without_other_back_ends)


def build(archive: Path, folder: Path, device: str) -> Path:
    """Return the folder of the programs. A build that was interrupted goes on where it stopped."""
    architecture = _architecture(device)
    source = made(folder / "source", lambda path: shutil.unpack_archive(archive, path))
    target = folder / (f"sm_{architecture}" if architecture else "cpu")
    if not all((target / "bin" / name).exists() for name in _PROGRAMS):
        configure(source, target, architecture)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        run("cmake", "--build", target, "--parallel", jobs, "--target", *_PROGRAMS)
    return target / "bin"


def configure(source: Path, target: Path, architecture: str | None) -> None:
    command = ["cmake", "-S", source, "-B", target, *_options(architecture)]
    try:
        run(*command)
    except BenchmarkError:
        fallback = _cublas_of_python() if architecture else []
        if not fallback:
            raise
        run(*command, *fallback)


def _cublas_of_python() -> list[str]:
    """For a toolkit that has only the compiler: the options to take the cuBLAS that comes with PyTorch, if any."""
    for folder in sys.path:
        for library in Path(folder).glob("nvidia/*/lib/libcublas.so.*"):
            return [
                f"-DCUDA_cublas_LIBRARY={library}",
                f"-DCUDA_cublasLt_LIBRARY={library.with_name(library.name.replace('cublas', 'cublasLt'))}",
                f"-DCMAKE_CUDA_FLAGS=-isystem {shlex.quote(str(library.parents[1] / 'include'))}",
                "-DGGML_CUDA_NO_VMM=ON",  # such a toolkit has no libcuda.so to link with either
            ]
    return []


def _options(architecture: str | None) -> list[str]:
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in _OFF)]
    if shutil.which("ninja"):  # unlike make, it compiles the rest while the CUDA library is still being built
        options.append("-GNinja")
    if architecture:
        options += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real", "-DGGML_CUDA_NCCL=OFF"]
        options.append("-DGGML_CUDA_FA_QUANTS=f16-f16")  # the only kind of KV cache that the rows use
    return options


def _architecture(device: str) -> str | None:
    """As in "89", or None for the processor."""
    if device == "CPU":
        return None
    if not device.startswith("CUDA"):
        raise BenchmarkError(f"llama.cpp is built only for NVIDIA's cards, and not for {device}.")
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    return (
        run("nvidia-smi", f"--id={card}", "--query-gpu=compute_cap", "--format=csv,noheader").strip().replace(".", "")
    )
