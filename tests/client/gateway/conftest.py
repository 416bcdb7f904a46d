import httpx
import pytest

from shardctl import Client, LocalCluster
from tests.models import SMOL
from tests.processes import READY_SECONDS


@pytest.fixture(scope="session")
def smol_cluster():
    with LocalCluster(SMOL, workers=2, http=True) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        yield cluster


@pytest.fixture(scope="session")
def base_url(smol_cluster):
    return smol_cluster.url


@pytest.fixture
def tiny(tiny_cluster):
    with httpx.Client(base_url=tiny_cluster.url, timeout=60, trust_env=False) as client:
        yield client
