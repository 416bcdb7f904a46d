"""Fetching single tensors, from a Hub and onto a disk that may both misbehave."""

import errno
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import msgspec
import pytest
from filelock import FileLock
from huggingface_hub import close_session, hf_hub_download

from shardctl import ModelError
from shardctl.shared.checkpoint import fallback
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.checkpoints import read_tensors, write_tensors
from tests.hub import GATED, OPEN, Hub
from tests.models import TINY

TENSORS = read_tensors(TINY)
LAYER = [name for name in TENSORS if ".layers.1." in name]
LAYER_BYTES = sum(len(TENSORS[name][2]) for name in LAYER)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "huggingface") as started:
        started.serve_this_process(monkeypatch)
        monkeypatch.setattr(fallback, "_FIRST_WAIT_SECONDS", 0)
        monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "home"))
        started.source = pin(OPEN)
        Checkpoint(started.source, print)
        started.sent.clear()
        yield started


def fetch(source, names=LAYER, on_progress=lambda _: None):
    """Assert that the tensors arrive intact."""
    checkpoint = Checkpoint(source, on_progress)
    checkpoint.fetch(names)
    assert {name: checkpoint[name].row_bytes().tobytes() for name in names} == {
        name: TENSORS[name][2] for name in names
    }


def stored(source):
    return [name for name in TENSORS if TensorCache(source).path(name).exists()]


def test_neighbours_come_in_one_request_and_only_once(hub):
    reports = []
    fetch(hub.source, on_progress=reports.append)
    fetch(hub.source)
    assert (hub.sent, stored(hub.source)) == ([LAYER_BYTES], LAYER)
    done = [report.done for report in reports]
    assert done == sorted(done)
    assert (done[0], done[-1], reports[-1].total) == (0, LAYER_BYTES, LAYER_BYTES)


def test_a_gap_is_not_fetched(hub):
    fetch(hub.source, [LAYER[0], LAYER[3], LAYER[4]])
    assert hub.sent == [len(TENSORS[LAYER[0]][2]), len(TENSORS[LAYER[3]][2] + TENSORS[LAYER[4]][2])]


def test_the_hugging_face_cache_is_used_where_it_lies(hub):
    hf_hub_download(OPEN, "model.safetensors", revision=hub.commit)
    hub.sent.clear()
    fetch(hub.source)
    assert (hub.sent, stored(hub.source)) == ([], [])


@pytest.mark.parametrize("faults", [[429, 429], [500, 503], ["cut"] * 7, ["cut", 429] * 5], ids=str)
def test_trouble_that_passes_costs_no_byte_twice(hub, faults):
    hub.faults += faults
    fetch(hub.source)
    assert (hub.faults, sum(hub.sent)) == ([], LAYER_BYTES)


@pytest.mark.parametrize("fault", ["whole", "elsewhere"])
def test_a_server_that_does_not_send_the_range(hub, fault):
    hub.faults.append(fault)
    fetch(hub.source)
    assert hub.faults == []


@pytest.mark.parametrize(("status", "cause"), [(401, "HF_TOKEN"), (404, "HTTP 404"), (429, "HTTP 429.*later")])
def test_trouble_that_stays_is_named_and_the_next_try_resumes(hub, status, cause):
    hub.faults += ["cut", *[status] * 9]
    with pytest.raises(ModelError, match=f"{OPEN}.*{cause}|{cause}"):
        fetch(hub.source)
    assert 0 < len(stored(hub.source)) < len(LAYER)
    hub.faults.clear()
    fetch(hub.source)
    assert sum(hub.sent) == LAYER_BYTES


@pytest.fixture
def refusing_address():
    """A port on loopback that is bound, so that nobody else has it, and does not listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_a_cdn_that_refuses_connections_is_tried_again(hub, refusing_address, monkeypatch):
    hub.cdn = f"http://{refusing_address}"
    with pytest.raises(ModelError, match=f"which serves the weights of {OPEN}, cannot be reached"):
        fetch(hub.source)

    def recover_while_waiting(message, *_):
        assert "Waiting" in message
        hub.cdn = None

    monkeypatch.setattr(fallback.log, "info", recover_while_waiting)
    fetch(hub.source)
    assert hub.sent == [LAYER_BYTES]


@pytest.mark.parametrize("status", [408, 429, 503])
def test_the_cached_commit_serves_while_the_hub_is_busy(hub, status):
    hub.api_status = status
    assert pin(OPEN) == hub.source


def test_a_rate_limit_is_named_if_no_commit_is_cached(hub):
    hub.api_status = 429
    with pytest.raises(ModelError, match="HTTP 429"):
        pin(GATED)


@pytest.mark.parametrize(("scheme", "advice"), [("socks5", "pip install socksio"), ("socks4", "has the form")])
def test_an_unusable_proxy_is_named_and_a_cached_model_opens(hub, refusing_address, monkeypatch, scheme, advice):
    fetch(hub.source)
    tokenizer_files = open_container(hub.source).tokenizer_files()
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.delenv("all_proxy", raising=False)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://user:secret@{refusing_address}")
    close_session()

    assert pin(OPEN) == hub.source
    assert open_container(hub.source).tokenizer_files() == tokenizer_files
    fetch(hub.source)
    for needs_the_hub in (lambda: pin(GATED), lambda: fetch(hub.source, list(TENSORS))):
        with pytest.raises(ModelError, match=f"ALL_PROXY.*{advice}") as raised:
            needs_the_hub()
        assert "secret" not in str(raised.value)


DAMAGE = {
    "a flipped bit": lambda content: bytes([content[0] ^ 1]) + content[1:],
    "cut off": lambda content: content[:100],
    "another format": lambda content: content[:-8] + b"\xff" + content[-7:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tensor_is_fetched_again(hub, damage):
    fetch(hub.source)
    path = TensorCache(hub.source).path(LAYER[1])
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    fetch(hub.source)
    assert hub.sent == [LAYER_BYTES, len(TENSORS[LAYER[1]][2])]


def break_off(hub):
    """Return the draft of the tensor in which a download ended."""
    hub.faults += ["cut", 404]
    with pytest.raises(ModelError, match="HTTP 404"):
        fetch(hub.source)
    (draft,) = TensorCache(hub.source).folder.glob("tensors/*.part")
    return draft


@pytest.mark.parametrize("suffix", [".part", ".crc"])
@pytest.mark.parametrize("damage", ["a flipped bit", "another format"])
def test_a_download_does_not_resume_from_damaged_bytes(hub, damage, suffix):
    draft = break_off(hub)
    lost, path = draft.stat().st_size, draft.with_suffix(suffix)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    fetch(hub.source)
    assert sum(hub.sent) == LAYER_BYTES + lost
    assert not list(draft.parent.glob("*.crc"))


def test_a_draft_without_a_checksum_is_resumed(hub):
    break_off(hub).with_suffix(".crc").unlink()
    fetch(hub.source)
    assert sum(hub.sent) == LAYER_BYTES


@pytest.mark.parametrize("content", ["", '{"format": 1}', '{"format": 2, "manifest": null}'])
def test_a_damaged_manifest_is_fetched_again(hub, content):
    (TensorCache(hub.source).folder / "manifest.json").write_text(content)
    fetch(hub.source)


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("fields", [["start"], ["end"], ["start", "end"]], ids=str)
def test_a_manifest_with_a_wrong_offset_is_made_again_and_no_tensor_is(hub, fields, has_checksum):
    fetch(hub.source)
    path = TensorCache(hub.source).folder / "manifest.json"
    original = path.read_bytes()
    content = json.loads(original)
    for field in fields:
        content["manifest"]["tensors"][LAYER[1]][field] += 2
    if not has_checksum:
        del content["checksum"]
    path.write_bytes(msgspec.json.encode(content))
    fetch(hub.source)
    assert path.read_bytes() == original
    assert hub.sent.count(len(TENSORS[LAYER[1]][2])) == 0


def test_a_frozen_neighbour_that_holds_a_draft_holds_nobody_up(hub):
    path = TensorCache(hub.source).path(LAYER[1])
    with FileLock(path.with_suffix(".lock")):
        fetch(hub.source)
    assert not [*path.parent.glob("*.draft"), *path.parent.glob("*.part")]


def test_a_full_disk(hub, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(ModelError, match=r"No space left on device.*SHARDCTL_HOME"):
        full.setattr(Path, "replace", refuse)
        fetch(hub.source)
    assert stored(hub.source) == []
    fetch(hub.source)


def test_a_copy_of_a_folder_is_taken_and_other_weights_at_the_same_path_are_not(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    source, weights = pin(str(folder)), folder / "model.safetensors"

    os.utime(weights, (0, 0))
    fetch(source)
    assert pin(str(folder)) == source

    weights.write_bytes(weights.read_bytes()[:-8192] + bytes(8192))
    with pytest.raises(ModelError, match="differ from those that the broker opened"):
        fetch(source)


def test_an_index_that_a_converter_left_behind_is_passed_over(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    write_tensors(folder, TENSORS, files=2)
    stale = dict.fromkeys(TENSORS, "model-00001-of-00005.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    fetch(pin(str(folder)), list(TENSORS))


def test_one_of_several_files_is_missing(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    write_tensors(folder, TENSORS, files=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match="has no model-00002-of-00002"):
        fetch(pin(str(folder)))
