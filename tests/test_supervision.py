import os
import subprocess
import sys

import pytest

CHILD = """
import sys, time
from shardctl.supervision import supervised_startup

with supervised_startup(True):
    print(sys.stdin.readline().strip(), flush=True)
print(repr(sys.stdin.read()), flush=True)
time.sleep(60)
sys.exit(3)
"""


def start_child(parent):
    environment = os.environ | {"SHARDCTL_PARENT_PID": str(parent.pid)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", CHILD], env=environment, text=True, **pipes)


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_child_leaves_its_stdin_alone_and_ends_with_its_parent(is_reaped):
    parent = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    with parent, start_child(parent) as child:
        child.stdin.write("first\nsecond")
        child.stdin.close()
        assert [child.stdout.readline(), child.stdout.readline()] == ["first\n", "'second'\n"]
        assert child.poll() is None
        parent.kill()
        if is_reaped:
            parent.wait()
        assert child.wait() == 0


def test_a_child_ends_if_its_parent_was_gone_before_it_looked():
    parent = subprocess.Popen([sys.executable, "-c", ""])
    parent.wait()
    with start_child(parent) as child:
        child.stdin.close()
        assert child.wait() == 0
