"""A gateway at the moments just after it, or a model, has arrived."""

import sys

import pytest

from shardctl.client.admin import AdminClient
from tests.models import TINY

# As pydantic does when it is interrupted, the import turns whatever the signal raises into an error of its own.
SIGNALLED_IN_AN_IMPORT = """
import signal, sys
from shardctl.cli import main

def signal_in_the_import(event, arguments):
    if event == "import" and arguments[0] == "fastapi":
        try:
            signal.raise_signal(signal.{name})
        except BaseException as error:
            raise RuntimeError from error

sys.addaudithook(signal_in_the_import)
main()
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_gateway_that_is_stopped_while_it_starts_ends_quietly(processes, name):
    program = [sys.executable, "-c", SIGNALLED_IN_AN_IMPORT.format(name=name)]
    ended = processes.run("gateway", "--supervised", "--broker", processes.address, "--http-port", 0, program=program)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("named", [{"model": TINY}, {"model": "default"}, {}])
def test_a_model_that_was_loaded_a_moment_ago_is_found(empty, named):
    with AdminClient(empty.address) as client:
        client.status()
        assert empty.http.post("/tokenize", json={"prompt": "Hi"} | named).status_code == 404
        client.load(TINY, wait=False)
    reply = empty.http.post("/tokenize", json={"prompt": "Hi"} | named)
    assert reply.status_code == 200, reply.text
