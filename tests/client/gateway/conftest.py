import contextlib
import shutil
from types import SimpleNamespace

import httpx
import pytest

from tests.client.gateway.waiting import connect
from tests.hub import OPEN, Hub
from tests.models import REFERENCE
from tests.processes import READY_SECONDS, Processes, wait_until

ADMITTED = "https://chat.example.org"


@pytest.fixture(scope="session")
def _empty_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    shutil.copytree(REFERENCE / "tiny" / "qwen2", folder / OPEN)
    with Hub(folder / "huggingface") as hub, Processes(folder) as processes:
        with contextlib.chdir(folder):
            processes.broker("--http", "--allow-origin", ADMITTED, env=hub.env)
            processes.worker("a", "--memory", "1GB", env=hub.env)
        with connect(processes.url) as http:
            wait_until(lambda: http.get("/status").json().get("workers"), READY_SECONDS)
            yield SimpleNamespace(http=http, hub=hub, folder=folder, address=processes.address, url=processes.url)


@pytest.fixture
def empty(_empty_cluster):
    """One worker, no model, and a Hub that has a llama. The broker's folder has a qwen2 under the same name."""
    yield _empty_cluster
    http = _empty_cluster.http
    for model in http.get("/status").json()["models"]:
        http.post("/operator/unload", json={"model": model["id"]}).raise_for_status()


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
