"""Seeded answers of a real model."""

import contextlib

from shardctl import Client
from tests.compatibility.recordings import as_json
from tests.models import SMOL
from tests.processes import READY_SECONDS, Processes, wait_until


@contextlib.contextmanager
def cluster_without_a_model(folder):
    with Processes(folder) as processes, Client(processes.address, connect_timeout=60) as client:
        processes.env["SHARDCTL_BROKER"] = processes.address
        processes.broker()
        processes.worker("a", "--engine", "cpu")
        wait_until(lambda: client.status()["workers"], READY_SECONDS)
        yield processes


@contextlib.contextmanager
def serving_smol(processes, dtype, revision):
    """Yields a client."""
    loaded = processes.run("load", SMOL, "--dtype", dtype, "--revision", revision, "--context", 256)
    assert loaded.returncode == 0, loaded.stderr
    try:
        with Client(processes.address) as client:
            yield client
    finally:
        processes.run("unload", SMOL)


def answer(client, request):
    reply = client.generate(**request)
    return as_json({key: getattr(reply, key) for key in ("prompt_ids", "text", "tokens", "logprobs", "top_logprobs")})
