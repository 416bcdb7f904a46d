import shutil

import pytest

from tests.hub import Hub
from tests.models import TINY


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "huggingface") as started:
        yield started


@pytest.fixture
def checkpoint(tmp_path):
    """A copy of the tiny model that a test may alter."""
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.fixture
def ask(processes, tiny_cluster):
    """Run a command against the shared cluster."""
    return lambda *arguments, **options: processes.run(*arguments, "--broker", tiny_cluster.address, **options)


@pytest.fixture
def ask_mixed(processes, mixed_cluster):
    """Run a command against the cluster with a model of each kind."""
    return lambda *arguments, **options: processes.run(*arguments, "--broker", mixed_cluster.address, **options)
