"""Today's processes start on the keys, the broker's state and the weight cache that a release wrote."""

import hashlib
import shutil

import pytest

from tests.compatibility.machine import converted_digests, new_machine
from tests.compatibility.recordings import changes
from tests.compatibility.wire import COMMIT
from tests.exhaustive import exhaustive
from tests.hub import GATED, OPEN
from tests.models import TINY
from tests.processes import wait_until


def identities(files):
    """These change when a file is written again, even with the same bytes."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


@pytest.fixture(scope="module")
def machine(release, tmp_path_factory):
    with new_machine(tmp_path_factory.mktemp("stored")) as restored:
        restored.restore(release)
        restored.cached_files = identities(restored.weights.rglob("*.bin"))
        restored.start_broker()
        restored.start_workers()
        yield restored


@exhaustive
def test_the_keys_are_spelt_the_same_and_admit(release, machine):
    assert changes(release.read("keys"), machine.processes.keys()) == []
    for role in ("client", "cluster"):
        with machine.client(role) as client:
            assert client.status()["models"][0]["id"] == OPEN


@exhaustive
def test_every_model_gives_the_same_answer_from_the_same_converted_files(release, machine):
    recorded = release.read("converted")
    answers = {name: machine.answer(name) for name in recorded}
    folders = machine.cache_folders()
    today = {name: {"answer": answers[name], "files": converted_digests(folders[name])} for name in recorded}
    assert changes(recorded, today) == []


@exhaustive
def test_nothing_is_downloaded_or_converted_again(release, machine):
    for name in (OPEN, GATED):
        assert machine.answer(name) == release.read("converted")[name]["answer"]
    assert machine.hub.sent == []
    assert identities(machine.cached_files) == machine.cached_files
    for name, folder in machine.cache_folders().items():
        if name in (OPEN, GATED):
            assert set(folder.rglob("*.bin")) <= set(machine.cached_files)


def test_another_dtype_is_converted_from_the_cached_tensors(release, tmp_path):
    with new_machine(tmp_path) as machine:
        machine.restore(release)
        machine.state_file.unlink()
        machine.start_broker("--model", OPEN, "--dtype", "bf16", "--min-workers", 1)
        machine.start_workers("a")
        assert machine.answer(OPEN) == release.read("unconverted")
        assert machine.hub.sent == []


def released_version(folder):
    """A folder's version as 14f6e21 made it: a sample of the weights, and a stamp of the files' times."""
    weights = (folder / "model.safetensors").read_bytes()
    sample = b"".join(weights[start : start + 256] for start in range(0, len(weights), len(weights) // 256 + 1))
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".json", ".jinja"))
    stamps = repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]).encode()
    return hashlib.sha256(sample).hexdigest()[:20] + hashlib.sha256(stamps).hexdigest()[:20]


def test_what_was_cached_of_a_model_folder_is_used_as_it_is(release, tmp_path):
    """A cache is named after its folder's path, so the recorded cache of the same checkpoint is renamed to fit."""
    with new_machine(tmp_path) as machine:
        machine.restore(release)
        machine.state_file.unlink()
        (mistral,) = (model for model in release.read("served")["models"] if model["name"] == "mistral")
        assert released_version(machine.models / "mistral") == mistral["version"]
        folder = str(shutil.copytree(TINY, machine.models / "open"))
        version = released_version(machine.models / "open")
        name = f"open-{hashlib.sha256(ascii((folder, version)).encode()).hexdigest()[:16]}"
        manifest = next(machine.weights.glob("open-*")).rename(machine.weights / name) / "manifest.json"
        moved = manifest.read_text().replace(OPEN, folder).replace(COMMIT, version)
        manifest.write_text(moved.replace('"is_folder":false', '"is_folder":true'))
        cached = identities(machine.weights.rglob("*.bin"))

        machine.start_broker("--model", folder, "--dtype", "q8", "--context", 128, "--min-workers", 1)
        machine.start_workers("a")
        assert machine.answer(folder) == release.read("converted")[OPEN]["answer"]
        assert machine.served()[0]["version"] == version
        assert identities(machine.weights.rglob("*.bin")) == cached


@exhaustive
def test_the_same_models_are_served_after_each_restart_though_the_hub_has_moved_on(release, tmp_path):
    """The second start reads the file as today's broker writes it, and repeats the release's --model."""
    recorded = release.read("served")
    with new_machine(tmp_path) as machine:
        machine.restore(release)
        machine.hub.commit = "1" * 40
        broker = machine.start_broker()
        assert changes(recorded["models"], machine.served()) == []

        machine.order("unload", machine.id_of("mistral"))
        wait_until(lambda: machine.id_of("mistral") not in machine.state_file.read_text())
        broker.terminate()
        assert broker.wait(60) == 0
        machine.start_broker(*recorded["options"])
        assert changes([model for model in recorded["models"] if model["name"] != "mistral"], machine.served()) == []


def test_another_default_model_replaces_the_old_one_and_no_loaded_one(release, tmp_path):
    _, replacement, *others = release.read("served")["models"]
    with new_machine(tmp_path) as machine:
        machine.restore(release)
        machine.start_broker("--model", replacement["name"])
        first, *rest = machine.served()
    assert first["name"] == replacement["name"]
    assert changes(others, rest) == []
