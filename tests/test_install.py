"""shardctl as a user installs it, away from the checkout. Its dependencies are those of the tests' environment."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.exhaustive import exhaustive
from tests.models import TINY

ROOT = Path(__file__).parents[1]
FOLDERS = ("broker", "worker", "client", "shared")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """What the Dockerfile is given to install from, with any changes that are not committed."""
    copy = tmp_path_factory.mktemp("source")
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", folder, source)
    (built,) = folder.glob("*.whl")
    return built


def modules_in(source):
    return {str(file.relative_to(source)) for name in FOLDERS for file in (source / name).rglob("*.py")}


def check_installs_and_answers(requirement, folder, client):
    target = folder / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, requirement)
    away = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(target)}}
    found = run(sys.executable, "-c", "import shardctl; print(*shardctl.__path__)", **away)
    assert Path(found.strip()).samefile(target / "shardctl")
    options = ("--model", TINY, "--max-tokens=8", "--temperature=0", "--json")
    reply = json.loads(run(target / "bin" / "shardctl", "run", "Hi", *options, **away))
    assert reply["tokens"] == client.generate([{"role": "user", "content": "Hi"}], max_tokens=8, temperature=0).tokens


def test_the_wheel_is_pure_python_and_holds_the_four_folders(wheel, source):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {f"shardctl/{module}" for module in modules_in(source)} <= packed
    assert all(name.startswith("shardctl/") for name in packed)
    web = source / "client/gateway/web"
    page = {f"shardctl/{file.relative_to(source)}" for file in web.rglob("*") if file.is_file()}
    assert "shardctl/client/gateway/web/index.html" in page
    intrinsics = "shardctl/worker/engines/tinygrad/language/intrinsics.cuh"
    assert {name for name in packed if not name.endswith(".py")} == {"shardctl/py.typed", intrinsics, *page}


def test_the_wheel_holds_the_markdown_library_as_published_with_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read("shardctl/client/gateway/web/vendor/markdown-it.js")
        notice = archive.read("shardctl/client/gateway/web/vendor/LICENSES.txt").decode()
    assert f"SHA-256 is {hashlib.sha256(library).hexdigest()}" in notice
    version = library.split()[2].decode()  # from its first comment
    assert f"markdown-it {version}" in notice
    assert "Permission is hereby granted" in notice


def test_the_source_distribution_holds_the_four_folders(wheel, source):
    """A plain `python -m build` makes its wheel from this."""
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        assert modules_in(source) <= {name.partition("/")[2] for name in archive.getnames()}


@exhaustive
def test_run_answers_when_installed_from_the_wheel(wheel, tmp_path, client):
    check_installs_and_answers(wheel, tmp_path, client)


@exhaustive
def test_run_answers_when_installed_from_a_git_url(source, tmp_path, client):
    repository = shutil.copytree(source, tmp_path / "repository", symlinks=True)
    git = ("git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Source")
    check_installs_and_answers(f"git+{repository.as_uri()}", tmp_path, client)
