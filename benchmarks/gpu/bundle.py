"""The bundle: one folder with all that the check would otherwise download."""

import hashlib
import importlib.util
import json
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

from benchmarks.gpu.llama_cpp import pack_source
from benchmarks.programs import BenchmarkError, made, note, run

ROOT = Path(__file__).parents[2]
LLAMA_CPP = "llama.cpp.tar.xz"
TOKENIZER = "tokenizer"

_VERSION = 1
_MANIFEST = "bundle.json"
_TEST_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
# Together they are larger than all the rest, and a machine for GPU work usually has them. By their modules.
LARGE = {"numpy": "numpy", "numba": "numba", "llvmlite": "llvmlite", "pillow": "PIL"}
_ONLY_FOR_DOWNLOADS = "hf_xet"


def prepare(folder: Path, python_version: str, left_out: list[str]) -> None:
    """Make it anew. The wheels are for this machine's system and processor."""
    try:
        from benchmarks.models import TOKENIZER_FILES, tokenizer_donor
    except ImportError as error:
        raise BenchmarkError(f"--prepare needs shardctl to be installed (pip install -e .): {error}.") from None
    if folder.exists() and any(folder.iterdir()) and not (folder / _MANIFEST).exists():
        raise BenchmarkError(f"{folder} holds other files than a bundle. Name another folder with --bundle.")

    def fill(target: Path) -> None:
        (target / TOKENIZER).mkdir(parents=True, exist_ok=True)
        donor = tokenizer_donor()
        for name in TOKENIZER_FILES:
            shutil.copyfile(donor / name, target / TOKENIZER / name)
        _download_wheels(target / "wheels", python_version, left_out)
        pack_source(target / LLAMA_CPP)
        (target / _MANIFEST).write_text(json.dumps({"version": _VERSION, "python": python_version}))

    fresh = made(folder.with_name(f"{folder.name}.new"), fill)
    shutil.rmtree(folder, ignore_errors=True)  # only when the one to replace it is whole
    fresh.rename(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    note(f"{folder} has {size / 1e6:.0f} MB, for Python {python_version}.")


def _download_wheels(folder: Path, python_version: str, left_out: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["tinygrad"], *_TEST_TOOLS]
    options = ["--only-binary=:all:", "--python-version", python_version, "--constraint", ROOT / "constraints.txt"]
    shutil.rmtree(folder, ignore_errors=True)
    run(sys.executable, "-m", "pip", "download", "--dest", folder, *options, *wanted)
    for name in [_ONLY_FOR_DOWNLOADS, *left_out]:
        for wheel in folder.glob(f"{name.lower().replace('-', '_')}-*"):
            wheel.unlink()


def unpack(folder: Path, work: Path) -> Path:
    """Return a folder for Python's path that has the bundle's packages. Nothing is installed into this Python."""
    _check_manifest(folder)
    wheels = sorted((folder / "wheels").glob("*.whl"))
    bundled = {wheel.name.partition("-")[0] for wheel in wheels}
    for name, module in LARGE.items():
        if name not in bundled and not importlib.util.find_spec(module):
            raise BenchmarkError(f"Neither {sys.executable} nor the bundle has {name}. Prepare it with --complete.")

    def extract(target: Path) -> None:
        target.mkdir(exist_ok=True)
        for wheel in wheels:
            try:
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(target)
            except zipfile.BadZipFile:
                raise BenchmarkError(f"{wheel} is damaged. Copy the bundle again.") from None

    names = hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode()).hexdigest()
    return made(work / f"packages-{names[:8]}", extract)


def _check_manifest(folder: Path) -> None:
    prepare_it = "Where there is a network, run: python -m benchmarks.gpu --prepare"
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        raise BenchmarkError(f"There is no bundle in {folder}. {prepare_it}") from None
    if manifest.get("version") != _VERSION:
        raise BenchmarkError(f"{folder} was made by another version of shardctl. {prepare_it}")
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if manifest["python"] != python:
        raise BenchmarkError(
            f"{folder} is for Python {manifest['python']}, and this is {python}. {prepare_it} --python-version {python}"
        )
