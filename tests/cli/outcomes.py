"""What every command promises about how it ends."""

import json
import re

_PROGRESS = re.compile(
    r"worker-\w+: \w+|The broker is listening on .*|  (Add a worker|Ask something|Web page, HTTP): .*"
)


def reply_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_fails(result, status, *causes):
    """Standard error holds one message, after any progress, and it names the causes. Returns it."""
    lines = [line for line in result.stderr.splitlines() if not _PROGRESS.fullmatch(line)]
    assert (result.returncode, result.stdout, len(lines)) == (status, "", 1), result.stderr
    assert lines[0].startswith("Error: ")
    for cause in causes:
        assert str(cause) in lines[0]
    return lines[0]
