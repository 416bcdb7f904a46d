"""The version of a local model follows from what its files hold."""

import hashlib
import os
import shutil

import pytest

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.standby.model_list import ModelList, ServedModel
from shardctl.broker.models.remembered import VerifyingResolver, models_to_open
from shardctl.shared.checkpoint import content_hash
from shardctl.shared.checkpoint.sources import load_manifest, pin
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol.options import ServeOptions
from tests.models import TINY


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "home"))
    return shutil.copytree(TINY, tmp_path / "model", copy_function=shutil.copyfile)


def flip_last_bit(file):
    """No sample reaches that byte, and the file keeps its size and its time."""
    before = file.stat()
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_has_the_same_version_and_any_edit_another(folder, tmp_path):
    versions = [pin(str(folder)).version]
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert pin(str(copy)).version == versions[0]
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        flip_last_bit(folder / name)
        versions.append(pin(str(folder)).version)
    assert len(set(versions)) == 4


def test_the_files_are_read_once(folder, monkeypatch):
    source = pin(str(folder))
    content_hash._hash_in_state.cache_clear()
    monkeypatch.delattr(hashlib, "file_digest")
    assert pin(str(folder)) == source


def test_a_pinned_model_opens_only_on_the_same_files(folder):
    options = ServeOptions(str(folder))
    model = VerifyingResolver().describe(options)
    os.utime(folder / "model.safetensors", (0, 0))
    assert VerifyingResolver().describe(options, PinnedModel.of(model)) == model
    flip_last_bit(folder / "model.safetensors")
    with pytest.raises(ModelError, match="have changed"):
        VerifyingResolver().describe(options, PinnedModel.of(model))


def test_what_was_cached_and_remembered_under_a_version_made_of_times_is_still_used(folder):
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".json", ".jinja"))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    stamp = hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]
    earlier = Source(str(folder), pin(str(folder)).version[:20] + stamp, is_folder=True)
    options = ServeOptions(str(folder))
    remembered = ModelList((ServedModel(options, PinnedModel(earlier, "q8", 64, 128)),))
    without_a_cache_here = models_to_open(remembered, None)
    load_manifest(earlier)

    source = pin(str(folder))
    assert TensorCache(source).folder == TensorCache(earlier).folder
    assert load_manifest(source).source == source != earlier
    assert models_to_open(remembered, None) == without_a_cache_here == [(options, PinnedModel(source, "q8", 64, 128))]

    os.utime(folder / "model.safetensors", (0, 0))  # as on a standby's machine
    assert VerifyingResolver().describe(options, PinnedModel(source, "q8", 64, 128)).source == source
