"""`--engine auto`, and the memory that a worker registers, on machines that this one is not."""

from types import SimpleNamespace

import pytest

from shardctl import InvalidRequestError, WorkerError
from shardctl.worker import engines, resources
from shardctl.worker.engines.base import Device

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    """32 GB of memory. Each engine is given its devices, by name: a GPU's memory, None, or an error."""

    def package(engine, devices):
        def create(name, threads):
            if isinstance(devices[name], Exception):
                raise devices[name]
            return SimpleNamespace(name=engine, device=name, memory_bytes=devices[name])

        return SimpleNamespace(
            create=create, devices=lambda: [Device(engine, n, "", n.lower() != "cpu") for n in devices]
        )

    def install(**installed):
        def find(engine):
            if engine not in installed | {"cpu": None}:
                raise WorkerError("not installed")
            return package(engine, installed.get(engine, {"cpu": None}))

        monkeypatch.setattr(engines, "_package", find)
        monkeypatch.setattr(resources, "usable_memory", lambda: 32 * GB)

    return install


def chosen(device=None, slot=0):
    engine = engines.create_engine("auto", device, 1, slot)
    return engine.name, engine.device, resources.memory_of(engine) // GB


def test_a_gpu_counts_with_its_own_memory(machine):
    machine(mlx={"cpu": None}, tinygrad={"CUDA:0": 12 * GB, "CPU": None})
    assert chosen() == ("tinygrad", "CUDA:0", 12)
    assert chosen("cpu") == ("cpu", "cpu", 32)


def test_without_a_gpu_that_works_it_is_the_cpu_engine(machine):
    machine(mlx={"cpu": None}, tinygrad={"AMD:0": WorkerError("no compiler"), "CPU": None})
    assert chosen() == ("cpu", "cpu", 32)
    with pytest.raises(WorkerError, match="no compiler"):
        chosen("AMD:0")
    with pytest.raises(InvalidRequestError, match="shardctl doctor"):
        chosen("AMD:1")


def test_workers_take_turns_at_the_gpus(machine):
    machine(tinygrad={"CUDA:0": 12 * GB, "CUDA:1": 8 * GB, "CPU": None})
    assert [chosen(slot=slot)[1] for slot in range(3)] == ["CUDA:0", "CUDA:1", "CUDA:0"]
    engine = engines.create_engine("auto", None, 1)
    assert [engines.workers_per_device(engine, 2, is_device_given) for is_device_given in (False, True)] == [1, 2]
