"""No GPU is at hand, so these stand one in for what MLX says of it. Arithmetic stays on the processor."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardctl.shared.errors import InvalidRequestError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines import create_engine, devices_of
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import Pipeline, follow, load

mx = pytest.importorskip("mlx.core", exc_type=ImportError)

GB = 10**9
MAC = {"device_name": "Apple M2", "memory_size": 16 * GB, "max_recommended_working_set_size": 11 * GB}
CARDS = [{"device_name": f"RTX {n}", "total_memory": 24 * GB, "free_memory": n * GB} for n in (20, 8)]


@pytest.fixture
def pretend(monkeypatch):
    def pretend(gpus, available=64 * GB):
        """Return the wired limits so far, and the devices that were selected."""
        limits, selected = [7], []
        monkeypatch.setattr(mx, "device_count", lambda kind: len(gpus))
        monkeypatch.setattr(mx.metal, "is_available", lambda: gpus == [MAC])
        monkeypatch.setattr(
            mx, "device_info", lambda gpu: next(info for i, info in enumerate(gpus) if gpu == mx.Device(mx.gpu, i))
        )
        monkeypatch.setattr(mx, "set_default_device", selected.append)
        monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or limits[-2])
        monkeypatch.setattr("shardctl.worker.engines.mlx.hardware.usable_memory", lambda: available)
        return limits, selected

    return pretend


def load_on(engine, on_progress=lambda _: None):
    model = describe(TINY, "f32")
    return engine.load(ShardSpec(model, 0, 4), Checkpoint(model.source, on_progress), on_progress, None)


@pytest.mark.parametrize(("gpus", "names"), [([], []), ([MAC], ["metal"]), (CARDS, ["cuda:0", "cuda:1"])])
def test_gpus_come_before_the_processor(pretend, gpus, names):
    pretend(gpus)
    *accelerators, last = devices_of("mlx")
    assert [(d.name, d.description, d.is_accelerator) for d in accelerators] == [
        (name, gpu["device_name"], True) for name, gpu in zip(names, gpus, strict=True)
    ]
    assert (last.name, last.is_accelerator) == ("cpu", False)
    assert create_engine("mlx", "CPU", 1).memory_bytes is None


@pytest.mark.parametrize(("available", "offered"), [(14 * GB, 11 * GB), (5 * GB, 5 * GB)])
def test_a_mac_offers_its_working_set_as_far_as_it_is_free(pretend, available, offered):
    pretend([MAC], available)
    assert create_engine("mlx", None, 1).memory_bytes == offered


def test_each_worker_takes_a_card_and_offers_what_is_free_on_it(pretend):
    limits, selected = pretend(CARDS)
    engine = create_engine("auto", None, 1, worker_index=1)
    assert (engine.name, engine.device, selected) == ("mlx", "cuda:1", [mx.Device(mx.gpu, 1)])
    assert 7 * GB < engine.memory_bytes < 8 * GB
    load_on(engine).close()
    assert limits == [7]


def test_memory_is_wired_while_there_is_a_shard(pretend):
    limits, _ = pretend([MAC])
    engine = create_engine("mlx", "metal", 1)
    first, second = load_on(engine), load_on(engine)
    first.close()
    first.close()
    assert limits == [7, 11 * GB]
    second.close()
    assert limits == [7, 11 * GB, 7]


def test_an_abandoned_load_unwires_its_memory(pretend):
    def abandon(progress):
        if progress.phase == "loading" and progress.done:
            raise KeyboardInterrupt

    limits, _ = pretend([MAC])
    with pytest.raises(KeyboardInterrupt):
        load_on(create_engine("mlx", "metal", 1), abandon)
    assert limits == [7, 11 * GB, 7]


def test_a_gpu_computes_quantised_weights_in_16_bits(pretend):
    folder = REFERENCE / "mlx" / "llama-4bit"

    def error():
        with Pipeline(describe(folder, "auto"), (2,), engine="mlx") as pipeline:
            return np.max(follow(pipeline, json.loads((folder / "expected.json").read_text())))

    pretend([])
    in_float32 = error()
    pretend([MAC])
    assert in_float32 < error() < 0.3


def test_a_card_that_cannot_compute_gets_a_remedy(pretend, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available")

    pretend(CARDS)
    monkeypatch.setattr(mx, "arange", fail)
    with pytest.raises(WorkerError, match=r"cuda:0: no kernel image.*nvidia-smi"):
        create_engine("mlx", "cuda", 1)


def test_an_unknown_device_lists_the_known(pretend):
    pretend([MAC])
    with pytest.raises(InvalidRequestError, match="Choose metal, cpu"):
        create_engine("mlx", "cuda:0", 1)


def test_an_engine_is_made_on_one_thread_and_used_on_another():
    def logits(shard):
        result = shard.forward([Span(0, 0, 3)], np.array([1, 2, 3], np.int32), [2])
        shard.close()
        return result

    engine = create_engine("mlx", None, 1)
    with ThreadPoolExecutor(1) as other:
        elsewhere = other.submit(lambda: logits(load_on(engine))).result()
    np.testing.assert_array_equal(elsewhere, logits(load(describe(TINY, "f32"), engine="mlx")))
