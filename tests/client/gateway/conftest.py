import httpx
import pytest


@pytest.fixture(scope="session")
def base_url(smol_cluster):
    return smol_cluster.url


@pytest.fixture
def tiny(tiny_cluster):
    with httpx.Client(base_url=tiny_cluster.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def mixed(mixed_cluster):
    with httpx.Client(base_url=mixed_cluster.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def smol(base_url):
    with httpx.Client(base_url=base_url, timeout=120, trust_env=False) as client:
        yield client
