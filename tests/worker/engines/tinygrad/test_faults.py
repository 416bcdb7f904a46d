"""A simulated card that is full, too old or lost, under the engine in this process."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from shardctl import ModelError, WorkerError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines import create_engine
from shardctl.worker.engines.common.page_table import PageRun
from shardctl.worker.engines.tinygrad.gpus import Gpu
from shardctl.worker.engines.tinygrad.nvidia import nvrtc
from tests.exhaustive import exhaustive
from tests.models import TINY, describe
from tests.simulated_gpu import DEVICE
from tests.worker.engines.pipeline import load

# A failure in a destructor would print a traceback beside the message.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

OUT_OF_MEMORY = 2
INVALID_IMAGE = 200
LAUNCH_FAILURE = 719
_unused_numbers = itertools.count(200)


def start_on_another_card():
    """tinygrad opens each device only once."""
    return create_engine("tinygrad", f"CUDA:{next(_unused_numbers)}", 1)


def failing(function, status):
    return lambda called: status if called == function else 0


def load_a_layer():
    return load(describe(TINY, "f32"), 1, 2, engine="tinygrad", device=DEVICE, limits=Limits(step_tokens=1))


@pytest.fixture
def real_compiler(card, monkeypatch):
    """In place of the simulated card's."""
    from shardctl.worker.engines.tinygrad.nvidia import compiler

    monkeypatch.setattr(compiler, "NvrtcCompiler", card.real_compiler)
    monkeypatch.setattr("tinygrad.runtime.support.compiler_cuda.NVRTCCompiler", card.real_compiler)


@pytest.fixture
def engine(card):
    return create_engine("tinygrad", DEVICE, 1)


@pytest.mark.parametrize("function", ["cuCtxCreate_v2", "cuMemAlloc_v2", "cuModuleLoadData"])
def test_a_card_that_is_full_at_the_start(card, function):
    card.fails = failing(function, OUT_OF_MEMORY)
    with pytest.raises(WorkerError, match=r"out of memory before any model is on it\. Close the programs"):
        start_on_another_card()


def test_a_card_with_no_room_beyond_the_reserve(card, monkeypatch):
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.engine.find_gpus", lambda: [Gpu("CUDA:9", "", 300_000_000)])
    with pytest.raises(WorkerError, match="CUDA:9 is out of memory before"):
        create_engine("tinygrad", "CUDA:9", 1)


def test_a_card_that_is_full_when_its_speed_is_measured(card, engine):
    card.memory_bytes = card.used_bytes
    with pytest.raises(WorkerError, match="out of memory before any model"):
        engine.measure()


@pytest.mark.parametrize(("function", "successes"), [("cuMemAlloc_v2", 5), ("cuGraphInstantiate_v2", 0)])
def test_a_card_that_fills_up_during_a_load_is_left_as_it_was(card, engine, function, successes):
    load_a_layer().close()
    before = card.used_bytes
    calls = itertools.count()
    card.fails = lambda called: OUT_OF_MEMORY if called == function and next(calls) >= successes else 0
    with pytest.raises(ModelError, match=r"CUDA:0 is out of memory .* lower the worker's --memory"):
        load_a_layer()
    assert card.used_bytes <= before
    engine.check_device()


def test_a_lost_card_is_not_taken_for_a_full_one(card, engine):
    card.failure = LAUNCH_FAILURE
    for action in (load_a_layer, engine.measure, engine.check_device):
        with pytest.raises(WorkerError, match="CUDA:0 has stopped working: CUDA Error 719"):
            action()


@pytest.mark.parametrize(
    ("capability", "known", "remedy"), [((3, 5), [50, 120], "--engine cpu"), ((6, 1), [75, 120], r"'\.\[cuda\]'")]
)
def test_a_card_that_is_too_old_for_the_compiler(card, real_compiler, monkeypatch, capability, known, remedy):
    monkeypatch.setattr(nvrtc, "load", lambda: SimpleNamespace(version=(12, 9), capabilities=known))
    card.capability = capability
    with pytest.raises(WorkerError, match=rf"too old: it has compute capability {capability[0]}\..*{remedy}"):
        start_on_another_card()


def test_without_nvrtc_no_other_compiler_is_tried(real_compiler, monkeypatch):
    monkeypatch.setattr(nvrtc, "load", nvrtc.load.__wrapped__)
    monkeypatch.setattr(nvrtc, "candidates", lambda: iter(()))
    with pytest.raises(WorkerError, match=r"^NVRTC.* is not installed.*'\.\[cuda\]'$"):
        start_on_another_card()


@pytest.mark.parametrize(("version", "said"), [(11_040, "too old: it has CUDA 11.4.*528"), (12_000, "INVALID_IMAGE")])
def test_a_driver_is_blamed_only_if_it_is_too_old(card, monkeypatch, version, said):
    monkeypatch.setattr(nvrtc, "load", lambda: SimpleNamespace(version=(12, 9)))
    card.cuda_version = version
    card.fails = failing("cuModuleLoadData", INVALID_IMAGE)
    with pytest.raises(WorkerError, match=said):
        start_on_another_card()


@exhaustive
@pytest.mark.parametrize("function", ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuCtxSynchronize", "cuMemcpyDtoH_v2"])
def test_a_step_that_runs_out_of_memory_gives_no_result_and_spoils_no_later_one(card, function):
    """A worker frees every sequence after a failed step, and keeps the shard."""
    shard = load_a_layer()

    def result(value):
        try:
            return shard.forward([Span(0, 0, 1)], np.linspace(value, 2, 64, dtype=np.float32)[None], []).copy()
        finally:
            shard.free(0)

    expected = result(-1)
    result(1)
    card.fails = failing(function, OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="out of memory"):
        result(-1)
    card.fails = failing(None, 0)
    np.testing.assert_array_equal(result(-1), expected)
    shard.close()


def test_a_list_of_pages_that_failed_to_reach_the_card_is_sent_again(card, engine):
    from shardctl.worker.engines.tinygrad.kv_cache import PageLists
    from shardctl.worker.engines.tinygrad.memory import read

    lists = PageLists(ShardSpec(describe(TINY, "f32"), 0, 1), DEVICE)
    card.fails = failing("cuMemcpyHtoDAsync_v2", OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="out of memory"):
        lists.update(0, PageRun(0, [5, 3]))
    card.fails = failing(None, 0)
    lists.update(0, PageRun(0, [5, 3]))
    assert read(lists.array)[0, :2].tolist() == [5, 3]


def test_a_gpu_takes_long_steps_and_a_processor_short_ones(engine):
    assert engine.support.limits.step_tokens == 512
    assert create_engine("tinygrad", "CPU", 1).support.limits.step_tokens == 256


@pytest.mark.parametrize("intrinsic", ["dot_bytes", "multiply_tiles"])
def test_a_card_that_computes_wrongly_is_refused(card, monkeypatch, intrinsic):
    from shardctl.worker.engines.tinygrad import language

    right = getattr(language, intrinsic)

    def wrong(first, second, *others):
        return right(first, second[::-1] if isinstance(second, list) else first, *others)

    monkeypatch.setattr(language, intrinsic, wrong)
    with pytest.raises(WorkerError, match="wrong result"):
        start_on_another_card()
