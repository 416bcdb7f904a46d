"""Carrying a broker's keys to its standby."""

import stat

import pytest
from typer.testing import CliRunner

from shardctl import ShardctlError
from shardctl.broker.auth.keyring import Keyring
from shardctl.cli import app


@pytest.fixture
def keys(tmp_path):
    def run(machine, *options):
        home = {"SHARDCTL_HOME": str(tmp_path / machine)}
        return CliRunner().invoke(app, ["keys", *map(str, options)], env=home, catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exported_keys_are_private_and_make_another_machine_the_same_broker(keys, tmp_path, encoding):
    file = tmp_path / "exported"
    assert keys("active", "--export", file) == ""
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text(file.read_text(), encoding, newline="\r\n")
    for _ in range(2):
        keys("standby", "--import", file)
    assert keys("standby") == keys("active")
    assert len({Keyring(tmp_path / machine / "state").broker_secret for machine in ("active", "standby")}) == 1
    assert stat.S_IMODE((tmp_path / "standby" / "state" / "keys.json").stat().st_mode) == 0o600


def test_other_keys_are_replaced_only_when_asked(keys, tmp_path):
    file = tmp_path / "exported"
    own = keys("standby")
    keys("active", "--export", file)
    keys("active", "--rotate", "client", "--export", file)
    with pytest.raises(ShardctlError, match=r"has other keys.*--replace"):
        keys("standby", "--import", file)
    with pytest.raises(ShardctlError, match="no earlier export"):
        keys("standby", "--export", file)
    assert keys("standby") == own
    keys("standby", "--import", file, "--replace")
    assert keys("standby") == keys("active")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ("", "not a whole file"),
        ('{"format": 1}', "not a whole"),
        ('{"format": 2}', "format 2"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(keys, tmp_path, content, words):
    file = tmp_path / "exported"
    if content is not None:
        file.write_text(content)
    own = keys("standby")
    with pytest.raises(ShardctlError, match=f"exported .*{words}"):
        keys("standby", "--import", file, "--replace")
    assert keys("standby") == own
