"""Rules of naming that hold across the whole source, and that no linter checks."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("broker", "worker", "client", "shared", "src")


@pytest.fixture(scope="module")
def public_classes():
    # src/shardctl links to the other folders, so a file may be found twice.
    files = {file.resolve() for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    classes = [
        (str(file.relative_to(ROOT.resolve())), node)
        for file in sorted(files)
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    assert {Path(file).parts[0] for file, _ in classes} == set(FOLDERS)
    return classes


def test_no_two_public_classes_share_a_name(public_classes):
    files_by_name = defaultdict(list)
    for file, node in public_classes:
        files_by_name[node.name].append(file)
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_every_public_class_has_a_docstring(public_classes):
    assert [f"{file}: {node.name}" for file, node in public_classes if not ast.get_docstring(node)] == []
