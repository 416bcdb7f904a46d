"""Which options put a machine's GPUs and its processor together, and what the processor's worker leaves them."""

import pytest
from typer.testing import CliRunner

from shardctl import InvalidRequestError
from shardctl.cli import app
from shardctl.cli.options import WorkerOptions
from shardctl.worker import engines, resources
from shardctl.worker.engines.base import Device

CARDS = [Device("tinygrad", f"CUDA:{number}", "", is_accelerator=True, has_own_memory=True) for number in range(2)]
BOTH = ["CUDA:0", "CUDA:1"]


@pytest.mark.parametrize(
    ("options", "is_divided_by_hand", "combined"),
    [
        ({}, False, BOTH),
        ({"threads": 4}, False, BOTH),
        ({}, True, []),
        ({"with_cpu": False}, False, []),
        ({"memory": "8GB"}, False, []),
        ({"engine": "tinygrad"}, False, []),
        ({"device": "CUDA:1"}, False, []),
        ({"device": "cuda:1", "with_cpu": True}, True, ["CUDA:1"]),
        ({"device": "CUDA", "with_cpu": True}, False, ["CUDA:0"]),
    ],
)
def test_options_that_divide_the_machine_keep_their_meaning(monkeypatch, options, is_divided_by_hand, combined):
    monkeypatch.setattr(engines, "accelerators_of", lambda _: CARDS)
    assert [gpu.name for gpu in WorkerOptions(**options).gpus_to_combine(is_divided_by_hand)] == combined


def test_a_gpu_in_main_memory_gets_no_processor_beside_it(monkeypatch):
    monkeypatch.setattr(engines, "accelerators_of", lambda _: [Device("mlx", "gpu", "", is_accelerator=True)])
    assert WorkerOptions(with_cpu=True).gpus_to_combine(is_divided_by_hand=False) == []


@pytest.mark.parametrize("command", ["run --workers", "up --workers", "worker --shared-by"])
def test_a_count_of_workers_is_refused_with_it(monkeypatch, command):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    error = CliRunner().invoke(app, [*command.split(), "2", "--with-cpu"]).exception
    assert isinstance(error, InvalidRequestError)
    assert command.split()[-1] in str(error)


def test_each_gpu_is_left_a_core_and_main_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setattr(resources, "usable_memory", lambda: 60 * 10**9)
    assert (resources.cores_beside(2), resources.memory_beside(2)) == (6, 57 * 10**9)
    assert (resources.cores_beside(50), resources.memory_beside(50)) == (1, 0)
