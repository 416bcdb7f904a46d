import stat

import pytest

from shardctl.shared.atomic_write import atomic_write


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_changes_only_once_it_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic_write(path, mode=0o600, sync=True) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert contents(tmp_path) == {"file": b"new"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_failure_leaves_nothing_but_a_resumable_draft(tmp_path):
    for draft in (None, tmp_path / "part"):
        with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file", resumable_draft=draft) as file:
            file.write(b"half")
            raise KeyboardInterrupt
    assert contents(tmp_path) == {"part": b"half"}
    with atomic_write(tmp_path / "file", resumable_draft=tmp_path / "part") as file:
        file.write(b" and half")
    assert contents(tmp_path) == {"file": b"half and half"}


def test_a_file_that_appeared_meanwhile_can_be_kept(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, unless=path.exists) as file:
        file.write(b"slower")
        path.write_bytes(b"quicker")
    assert contents(tmp_path) == {"file": b"quicker"}
