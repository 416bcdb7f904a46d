import os

import pytest

from shardctl import Client, LocalCluster
from tests.models import SMOL, TINY
from tests.processes import READY_SECONDS, Processes


def pytest_configure(config):
    """Compiled kernels and converted weights are kept between runs, but apart from the user's own."""
    os.environ["SHARDCTL_HOME"] = str(config.cache.mkdir("shardctl-home"))
    for name in ("SHARDCTL_BROKER", "SHARDCTL_KEY", "SHARDCTL_KEY_FILE"):
        os.environ.pop(name, None)
    # Or each of the hundreds of processes that the tests start would compile the package's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def tiny_cluster():
    """Two workers that no test may harm."""
    with LocalCluster(TINY, workers=2, kv_tokens=4096, http=True) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        yield cluster


@pytest.fixture(scope="session")
def smol_cluster():
    """A real model on two workers that no test may harm."""
    with LocalCluster(SMOL, workers=2, http=True) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        yield cluster


@pytest.fixture
def client(tiny_cluster):
    with Client(tiny_cluster.address) as connected:
        yield connected
