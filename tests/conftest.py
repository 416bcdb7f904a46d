import os

import pytest
from hypothesis import HealthCheck, settings

from shardctl import Client, LocalCluster
from shardctl.client.admin import AdminClient
from tests.mixed import SEEING
from tests.models import SMOL, TINY, TINY_EMBEDDER, TINY_RERANKER
from tests.processes import READY_SECONDS, Processes

# Property tests try the same examples in every run. They restore their own files, and a busy machine may slow them.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests of the simulated card, on this device of tinygrad's instead")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if not config.getoption("--device"):
            return not item.get_closest_marker("needs_device")
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_on_a_card = parameters.get("device") == "CUDA" and "card" not in item.fixturenames
        return is_on_a_card or item.get_closest_marker("needs_device")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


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


@pytest.fixture(scope="session")
def mixed_cluster():
    """One worker that no test may harm, with a tiny model of each kind. The first of them does not chat."""
    with (
        LocalCluster(TINY_EMBEDDER, workers=1, threads=1, http=True) as cluster,
        AdminClient(cluster.address) as client,
    ):
        for name in (TINY_RERANKER, SEEING, TINY):
            client.load(name, wait=False)
        for name in (TINY_EMBEDDER, TINY_RERANKER, SEEING, TINY):
            client.wait_ready(READY_SECONDS, model=name)
        yield cluster


@pytest.fixture
def mixed_client(mixed_cluster):
    with Client(mixed_cluster.address) as connected:
        yield connected


@pytest.fixture
def client(tiny_cluster):
    with Client(tiny_cluster.address) as connected:
        yield connected
