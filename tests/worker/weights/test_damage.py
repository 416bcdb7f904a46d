"""Whatever happens to a file in the cache, it is either read as it was written or counts as absent."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardctl.shared.checkpoint.sources import load_manifest, pin
from shardctl.shared.checkpoint.tensor_cache import TensorCache, read_manifest, trailer
from shardctl.worker.weights.converted import ConvertedWeights
from tests.damage import damaged
from tests.models import TINY

CONTENT = np.random.default_rng(0).integers(1, 256, 300, np.uint8)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path))
    return pin(str(TINY))


@given(st.data())
def test_a_manifest(source, data):
    manifest, folder = load_manifest(source), TensorCache(source).folder
    path = folder / "manifest.json"
    original = path.read_bytes()
    path.write_bytes(data.draw(damaged(original)))
    found = read_manifest(folder)
    path.write_bytes(original)
    assert found in (None, manifest)


def test_a_manifest_whose_checksum_has_lost_its_name(source):
    manifest, folder = load_manifest(source), TensorCache(source).folder
    assert read_manifest(folder) == manifest
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"checksum"', '"cheCksum"').replace("rope_theta", "rope_thetb"))
    assert read_manifest(folder) is None


@given(damaged(CONTENT.tobytes() + trailer(zlib.crc32(CONTENT))))
def test_a_fetched_tensor(source, content):
    cache = TensorCache(source)
    path = cache.path("tensor")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if cache.has("tensor", CONTENT.size):
        assert content[: CONTENT.size] == CONTENT.tobytes()
    else:
        assert not path.exists()


@pytest.mark.parametrize("pattern", ["q8/*.bin", "checksums/*.crc"])
@settings(max_examples=40)
@given(st.data())
def test_a_converted_file_or_its_checksum(source, pattern, data):
    converted = ConvertedWeights(source, "q8", 3)
    converted.write("layer-0", CONTENT.size, [CONTENT])
    np.testing.assert_array_equal(converted.map("layer-0", CONTENT.size), CONTENT)
    (path,) = TensorCache(source).folder.glob(pattern)
    original = path.read_bytes()
    content = data.draw(damaged(original))
    path.write_bytes(content)
    assert converted.has("layer-0", CONTENT.size) == (content == original)
