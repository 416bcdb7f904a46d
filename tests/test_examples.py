import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def ask(address):
    env = os.environ | {"SHARDCTL_BROKER": address, "PYTHONIOENCODING": "utf-8"}
    return subprocess.run([sys.executable, EXAMPLES / "ask.py", "Hi"], env=env, capture_output=True, check=False)


def test_ask_prints_the_clusters_answer(tiny_cluster, client):
    expected = client.generate([{"role": "user", "content": "Hi"}], max_tokens=128, temperature=0).text
    result = ask(tiny_cluster.address)
    assert expected
    assert (result.returncode, result.stdout.decode(), result.stderr) == (0, expected + "\n", b"")


def test_ask_reports_a_failure_in_one_line():
    result = ask("not an address")
    assert result.returncode == 1
    assert result.stderr.decode().startswith("Error: 'not an address' is not a broker's address")
