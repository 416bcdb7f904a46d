"""Finding and choosing devices, with stand-ins for the drivers. No test here opens a GPU."""

import json
import os
import platform
import shutil
import subprocess
import sys

import pytest

from shardctl import InvalidRequestError, WorkerError
from shardctl.cli.commands.doctor import doctor
from shardctl.worker import resources
from shardctl.worker.engines import create_engine, devices_of
from shardctl.worker.engines.tinygrad import gpus
from shardctl.worker.engines.tinygrad.gpus import Gpu, find_gpus

CARDS = ("0, GPU-aa11, 11800, NVIDIA GeForce RTX 3060", "1, GPU-bb22, [N/A], NVIDIA GB10")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A machine with no GPU, whose only programs are those that the test installs."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    for function in (gpus.find_gpus, gpus.nvidia_driver_problem):
        monkeypatch.setattr(function, "__defaults__", (tmp_path,))

    def install(name, *lines, status=0):
        (tmp_path / name).write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in lines), f"exit {status}"]))
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def trial(monkeypatch):
    """Replaces the computation that proves a device."""
    from shardctl.worker.engines.tinygrad import backend, engine

    yield lambda outcome: monkeypatch.setattr(engine, "_self_test", outcome)
    backend.select("CPU")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_gpus_come_before_the_processor(programs):
    programs("nvidia-smi", *CARDS)
    programs("clang")
    found = [(device.name, device.is_accelerator) for device in devices_of("tinygrad")]
    assert found == [("CUDA:0", True), ("CUDA:1", True), ("CPU", False)]


@pytest.mark.parametrize(
    ("visible", "models"), [("1", ["GB10"]), ("GPU-bb,0", ["GB10", "3060"]), ("0,7,1", ["3060"]), ("", [])]
)
def test_cards_are_numbered_as_cuda_sees_them(programs, monkeypatch, visible, models):
    programs("nvidia-smi", *CARDS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [(gpu.name, gpu.description.split()[-1]) for gpu in find_gpus()]
    assert found == [(f"CUDA:{number}", model) for number, model in enumerate(models)]


def test_amd_cards_are_numbered_by_their_nodes(programs, tmp_path):
    nodes = {"0/gpu_id": 0, "2/gpu_id": 51, "2/properties": "simd_count 192\ndrm_render_minor 129", "10/gpu_id": 52}
    write_files(tmp_path / "sys/devices/virtual/kfd/kfd/topology/nodes", nodes)
    card = {"mem_info_vram_total": 9000, "mem_info_vram_used": 1000, "product_name": "Radeon"}
    write_files(tmp_path / "sys/class/drm/renderD129/device", card)
    assert find_gpus() == [Gpu("AMD:0", "Radeon", 8000), Gpu("AMD:1", "AMD GPU", None)]


@pytest.mark.parametrize(("machine", "names"), [("arm64", ["METAL"]), ("x86_64", [])])
def test_metal_is_for_apple_silicon(programs, monkeypatch, machine, names):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert [gpu.name for gpu in find_gpus()] == names


def test_with_a_broken_driver_and_no_clang_it_says_what_to_install(programs):
    programs("nvidia-smi", "NVIDIA-SMI has failed, because, well, it has", status=9)
    with pytest.raises(WorkerError, match="driver or clang"):
        devices_of("tinygrad")
    with pytest.raises(WorkerError, match="needs clang"):
        create_engine("tinygrad", "cpu", 1)


@pytest.mark.parametrize("name", ["gpu", "CUDA:x", "CUDA:-1", "METAL:1", "PCI+AMD", "DISK:/tmp/x", "NULL"])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(InvalidRequestError, match="shardctl doctor"):
        create_engine("tinygrad", name, 1)


def test_a_gpu_has_the_memory_that_is_free_on_it(programs, trial):
    programs("nvidia-smi", *CARDS)
    trial(lambda _: None)
    assert 11e9 < resources.memory_of(create_engine("tinygrad", "cuda", 1)) < 11800 * 2**20
    for name in ("CUDA:1", "CL"):
        engine = create_engine("tinygrad", name, 1)
        with pytest.raises(WorkerError, match="--memory"):
            resources.memory_of(engine)


def test_the_processor_has_no_memory_of_its_own():
    assert create_engine("tinygrad", "CPU", 1).memory_bytes is None


@pytest.mark.parametrize("name", ["AMD:1", "NV:0", "CUDA:0"])
def test_tinygrad_is_held_to_the_kernel_drivers(trial, name):
    from tinygrad.helpers import DEV

    seen = []
    trial(lambda _: seen.extend([DEV.device, DEV.target("AMD").interface, DEV.target("NV").interface]))
    create_engine("tinygrad", name, 1)
    assert seen == [name.partition(":")[0], "KFD", "NVK"]


def test_a_compiler_that_fails_is_reported_with_the_remedy(tmp_path):
    code = "from shardctl.worker.engines import create_engine; create_engine('tinygrad', 'CPU', 1)"
    environment = os.environ | {"CC": shutil.which("false"), "SHARDCTL_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "WorkerError: tinygrad cannot compute on CPU" in result.stderr
    assert "It needs clang" in result.stderr


def notes_of_auto():
    notes = []
    assert create_engine("auto", None, 1, warn=notes.append).name == "cpu"
    return notes


def put_on_the_bus(root, vendor="0x10de", kind="0x030000"):
    write_files(root / "sys/bus/pci/devices/0000:01:00.0", {"vendor": vendor, "class": kind})


def test_a_card_without_its_engine_is_not_passed_over_in_silence(programs, monkeypatch):
    programs("nvidia-smi", CARDS[0])
    monkeypatch.setitem(sys.modules, "tinygrad", None)
    (note,) = notes_of_auto()
    assert note.startswith("CUDA:0 (NVIDIA GeForce RTX 3060) is not used.")
    assert note.endswith("pip install '.[cuda]'")
    for engine, device in (("tinygrad", None), ("auto", "CUDA:0")):
        with pytest.raises(WorkerError, match=r"'\.\[cuda\]'"):
            create_engine(engine, device, 1)


def test_a_card_without_a_working_driver_is_not_either(programs, tmp_path, monkeypatch, capsys):
    put_on_the_bus(tmp_path)
    assert "driver is not installed" in notes_of_auto()[0]
    programs("nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch", status=18)
    assert "version mismatch" in notes_of_auto()[0]
    doctor(as_json=True)
    (card,) = [device for device in json.loads(capsys.readouterr().out)["devices"] if device["is_accelerator"]]
    assert "driver does not work" in card["problem"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert notes_of_auto() == []


@pytest.mark.parametrize(("vendor", "kind"), [("0x8086", "0x030000"), ("0x10de", "0x040300")], ids=["Intel", "audio"])
def test_other_devices_on_the_bus_need_no_word(programs, tmp_path, vendor, kind):
    put_on_the_bus(tmp_path, vendor, kind)
    assert notes_of_auto() == []
