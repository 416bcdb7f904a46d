import subprocess
import sys

import pytest

from shardctl.worker.engines.cpu.compiler import kernel


def double(number):
    return 2 * number


def comes_from_disk(number):
    compiled = kernel(double)
    assert compiled(number) == 2 * number
    return bool(compiled.stats.cache_hits)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path))
    return tmp_path


def test_each_signature_is_compiled_once(home):
    assert [comes_from_disk(number) for number in (1, 1.5, 2, 2.5)] == [False, False, True, True]


def test_a_damaged_kernel_is_compiled_again(home):
    comes_from_disk(1)
    (path,) = home.rglob("*.bin")
    path.write_bytes(path.read_bytes()[:-100])
    assert [comes_from_disk(1), comes_from_disk(1)] == [False, True]


def test_a_cache_that_cannot_be_written_is_done_without(home):
    (home / "cache").write_text("a file in the folder's place")
    assert [comes_from_disk(1), comes_from_disk(1)] == [False, False]


def test_the_vocabulary_does_not_import_the_engine():
    check = "import sys, shardctl.worker.engines.cpu.simd.elementary; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", check], check=True, capture_output=True, text=True).stdout.split()
    assert "shardctl.worker.engines.cpu.compiler" in modules
    assert "shardctl.worker.engines.cpu.engine" not in modules
