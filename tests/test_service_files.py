"""The units for systemd and the jobs for launchd in examples/."""

import configparser
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from shardctl.cli import app

EXAMPLES = Path(__file__).parents[1] / "examples"
PROGRAM = "/opt/shardctl/bin/shardctl"
ROLES = ["broker", "worker"]


def unit_of(role):
    return EXAMPLES / "systemd" / f"shardctl-{role}.service"


def systemd_command(role):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(unit_of(role).read_text())
    return shlex.split(unit["Service"]["ExecStart"])


def launchd_command(role):
    job = plistlib.loads((EXAMPLES / "launchd" / f"shardctl.{role}.plist").read_bytes())
    assert job["Label"] == f"shardctl.{role}"
    return job["ProgramArguments"]


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("command_of", [systemd_command, launchd_command])
def test_the_command_line_takes_the_command_and_it_holds_no_key(command_of, role):
    program, name, *arguments = command_of(role)
    assert (program, name) == (PROGRAM, role)
    options = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if role == "worker":
        assert options["key"] is None
        assert Path(options["key_file"]).name == "cluster.key"
    else:
        assert options["host"] == "0.0.0.0"


def test_the_docs_install_what_the_files_expect():
    docs = (EXAMPLES.parent / "docs" / "operations.md").read_text()
    installed = re.findall(r"^install .* examples/(\S+) ", docs, re.MULTILINE)
    assert {file.parent.name for pattern in installed for file in EXAMPLES.glob(pattern)} == {"systemd", "launchd"}
    for file in (*map(unit_of, ROLES), *EXAMPLES.glob("launchd/*")):
        paths = re.findall(r"/(?:opt|etc|var|usr)/[\w/.]+", file.read_text())
        assert [path for path in paths if path not in docs and not path.endswith((".log", "huggingface"))] == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    copies = [tmp_path / unit_of(role).name for role in ROLES]
    for role, copy in zip(ROLES, copies, strict=True):
        copy.write_text(unit_of(role).read_text().replace(PROGRAM, sys.executable))  # the program must exist
    result = subprocess.run(["systemd-analyze", "verify", *copies], capture_output=True, text=True, check=False)
    # An unknown setting is only a warning, and the machine's own units may have some too.
    assert (result.returncode, [line for line in result.stderr.splitlines() if "shardctl-" in line]) == (0, [])
