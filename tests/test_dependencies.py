"""The bounds in pyproject.toml, against the versions that are known to work and known to fail."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
GROUPS = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
REQUIREMENTS = [Requirement(line) for group in GROUPS for line in group]
TESTED = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)


def verdicts(name, version):
    """Whether each requirement of that package admits the version."""
    return {version in each.specifier for each in REQUIREMENTS if canonicalize_name(each.name) == name}


def test_the_tested_versions_are_within_the_bounds():
    assert [name for name, version in TESTED.items() if False in verdicts(name, version)] == []


@pytest.mark.parametrize(("name", "version"), [("mlx", "0.32.4"), ("jinja2", "3.1.5"), ("msgspec", "0.20.0")])
def test_a_version_that_is_too_old_is_ruled_out(name, version):
    assert verdicts(name, version) == {False}


@pytest.mark.parametrize("name", ["numba", "mlx-lm", "tinygrad"])
def test_a_package_whose_private_parts_are_used_is_held_to_the_tested_release(name):
    tested = Version(TESTED[name])
    assert verdicts(name, f"{tested.major}.{tested.minor + 1}.0") == {False}
