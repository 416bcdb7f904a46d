"""Help, and mistakes that are caught before any model is opened."""

import socket

import pytest

import shardctl
from tests.cli.outcomes import assert_fails
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--version"], [f"shardctl {shardctl.__version__}\n"]),
        (["--help"], ["run", "up", "broker", "worker", "generate", "chat", "status", "keys", "drain"]),
        (["run", "--help"], ["workers", "model", "temperature"]),
    ],
)
def test_help_and_version_import_nothing_heavy(processes, arguments, expected):
    result = processes.run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert all(text in result.stdout for text in expected)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "shardctl" in imported
    assert not imported & {"numba", "numpy", "transformers"}


@matrix(
    ("arguments", "cause"),
    [
        (["run", "Hi", "--temperature=-1"], "temperature must be between 0 and 100"),
        (["run", "Hi", "--temperature=nan"], "temperature must be"),
        (["run", "Hi", "--top-p=1.5"], "top_p must be above 0 and at most 1"),
        (["run", "Hi", "--top-k=-1"], "top_k must be"),
        (["run", "Hi", "--min-p=2"], "min_p must be"),
        (["run", "Hi", "--max-tokens=-1"], "max_tokens must be"),
        (["run", "Hi", "--stop="], "stop must be"),
        (["run", "Hi", "--raw", "--system=Be brief."], "--system needs the chat template"),
        (["run", "--raw"], "A chat needs the chat template"),
        (["run", ""], "The prompt is empty"),
        (["run", "Hi", "--memory=lots"], "'lots' is not a size"),
        (["run", "Hi", "--context=1000"], "at most 256 tokens"),
        (["run", "Hi", "--revision=main"], "is a folder"),
    ],
)
def test_a_bad_value_for_run(processes, arguments, cause):
    assert_fails(processes.run(*arguments, "--model", TINY, "--workers=1"), 2, cause)


@pytest.mark.parametrize("command", [["worker"], ["generate", "Hi"]])
def test_a_bad_broker_address(processes, command):
    assert_fails(processes.run(*command, "--broker=localhost:port"), 2, "'localhost:port' is not a broker's address")


@pytest.mark.parametrize(("option", "cause"), [("--nonsense", "nonsense"), ("--workers=0", "workers")])
def test_an_option_that_does_not_parse(processes, option, cause):
    result = processes.run("run", "Hi", option)
    assert (result.returncode, result.stdout, result.stderr.count("Error")) == (2, "", 1)
    assert cause in result.stderr


@exhaustive
def test_no_broker(processes):
    assert_fails(processes.run("generate", "Hi", "--broker", processes.address), 1, processes.address, "broker")


@matrix("offset", [0, 1])
@matrix("command", ["broker", "up"])
def test_a_port_in_use(processes, command, offset):
    taken = processes.port + offset
    with socket.create_server(("127.0.0.1", taken)):
        result = processes.run(command, "--model", TINY, "--port", processes.port)
    assert_fails(result, 1, f"Port {taken}", "in use", "--port")
