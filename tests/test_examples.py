import ast
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardctl import CapacityError, Client
from shardctl.client.admin import AdminClient
from tests.compatibility.tap import Tap
from tests.exhaustive import exhaustive
from tests.models import MINILM, MS_MARCO, TINY
from tests.processes import READY_SECONDS, free_port

EXAMPLES = Path(__file__).parents[1] / "examples"


def ask(address, example="ask.py", question="Hi"):
    env = os.environ | {"SHARDCTL_BROKER": address, "PYTHONIOENCODING": "utf-8"}
    return subprocess.run([sys.executable, EXAMPLES / example, question], env=env, capture_output=True, check=False)


@pytest.fixture
def expected(client):
    text = client.generate([{"role": "user", "content": "Hi"}], max_tokens=128, temperature=0).text
    assert text
    return text


def assert_fails_in_one_line(result, cause):
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (1, b"")
    assert line.startswith(f"Error: {cause}")


@pytest.mark.parametrize("example", ["ask.py", "raw_client.py"])
def test_an_example_prints_the_clusters_answer(example, tiny_cluster, expected):
    result = ask(tiny_cluster.address, example)
    assert (result.returncode, result.stdout.decode(), result.stderr) == (0, expected + "\n", b"")


def test_ask_reports_a_failure_in_one_line():
    result = ask("not an address")
    assert result.returncode == 1
    assert result.stderr.decode().startswith("Error: 'not an address' is not a broker's address")


@pytest.mark.parametrize("lost", [[0, 3], range(5, 200)], ids=["gaps", "the end"])
def test_the_raw_client_has_lost_events_replayed(lost, tiny_cluster, expected):
    with Tap(int(tiny_cluster.address.rpartition(":")[2]), lost) as tap:
        result = ask(tap.address, "raw_client.py")
    assert (result.returncode, result.stdout.decode()) == (0, expected + "\n")
    assert any(message.fields.get("replayed") for message in tap.connections[0])


def test_the_raw_client_reports_a_refusal(tiny_cluster):
    assert_fails_in_one_line(ask(tiny_cluster.address, "raw_client.py", "long " * 100), "The prompt has ")


def test_the_raw_client_reports_a_failed_request(processes):
    processes.broker("--model", TINY, "--capacity-wait", 0)
    with Client(processes.address, connect_timeout=60) as client, pytest.raises(CapacityError) as failure:
        client.generate("Hi")
    assert_fails_in_one_line(ask(processes.address, "raw_client.py"), failure.value)


@exhaustive
def test_the_raw_client_reports_a_missing_broker():
    assert_fails_in_one_line(ask(f"127.0.0.1:{free_port()}", "raw_client.py"), "The broker does not answer.")


def test_the_raw_client_needs_only_pyzmq_and_msgpack():
    imported = set()
    for node in ast.walk(ast.parse((EXAMPLES / "raw_client.py").read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"msgpack", "zmq"}


@pytest.fixture
def search_url(smol_cluster):
    """For one test, the chat model's workers also hold an embedding model and a reranker."""
    with AdminClient(smol_cluster.address) as client, contextlib.ExitStack() as loaded:
        for name in (MINILM, MS_MARCO):
            client.load(name, stages=1, replicas=1, wait=False)
            loaded.callback(client.unload, name)
            client.wait_ready(READY_SECONDS, model=name)
        yield smol_cluster.url


def test_the_langchain_search_finds_the_page_that_answers(search_url):
    files = [EXAMPLES.parent / "docs" / name for name in ("docker.md", "speculation.md", "scaling.md")]
    command = [sys.executable, EXAMPLES / "search_docs.py", "What does a draft model do?", *files]
    env = os.environ | {"SHARDCTL_URL": search_url, "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=False)
    assert (result.returncode, result.stderr) == (0, "")
    answer, _, sources = result.stdout.rpartition("\n\n")
    assert "draft" in answer.lower()
    assert [line.partition(":")[0] for line in sources.splitlines()] == ["speculation.md"] * 3
