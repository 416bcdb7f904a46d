"""What the contract suite cannot see: memory, threads, compilation, and the cutting of steps and weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardctl import ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.paths import cache_folder
from shardctl.shared.protocol.steps import Span
from tests.exhaustive import exhaustive
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens


def bytes_held():
    """By tinygrad, for use or for reuse."""
    from tinygrad import Device, GlobalCounters

    spare = sum(size * len(buffers) for (size, _), buffers in Device.default.allocator.cache.items())
    return GlobalCounters.mem_used_per_device[Device.DEFAULT] + spare


def ragged_steps(pipeline):
    """Batches end in mid-span, tiles in mid-air, and lone tokens stand between chunks."""
    pipeline.prefill(0, some_tokens(150))
    mixed = pipeline.step({1: some_tokens(70, 1), 0: [5], 2: some_tokens(97, 2)}, range(60, 81))
    pipeline.each("fork", 3, 2, 45)
    return np.concatenate([mixed, pipeline.step({0: [1], 3: [2], 2: [3]}), pipeline.step({3: [4]})])


def assert_agrees_with_cpu(model):
    with Pipeline(model, engine="tinygrad") as own, Pipeline(model) as other:
        np.testing.assert_allclose(ragged_steps(own), ragged_steps(other), atol=0.02)


@exhaustive
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_ragged_steps_agree_with_the_cpu_engine(family):
    assert_agrees_with_cpu(describe(REFERENCE / "tiny" / family, "f32"))


@exhaustive
def test_little_room_for_scores_and_weights_in_pieces_change_nothing(monkeypatch):
    monkeypatch.setattr(ShardSpec, "scratch_bytes", 20_000)
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.weights._WEIGHTS_AT_ONCE", 1500)
    assert_agrees_with_cpu(describe(TINY, "f32"))


def test_what_lies_in_unused_cache_does_no_harm():
    model, tokens = describe(TINY, "f32"), some_tokens(5)
    with Pipeline(model, (2,), engine="tinygrad") as pipeline:
        clean = pipeline.feed(0, tokens)
        pipeline.shards[1].forward([Span(1, 0, 32)], np.full((32, 64), np.nan, np.float32), [])
        pipeline.shards[1].free(1)
        np.testing.assert_array_equal(pipeline.feed(2, tokens), clean)


def test_no_step_compiles_anything(monkeypatch):
    with Pipeline(describe(TINY, "f32"), engine="tinygrad") as pipeline:
        monkeypatch.setattr("tinygrad.Tensor.linear_with_vars", lambda *_: pytest.fail("a step scheduled a kernel"))
        ragged_steps(pipeline)


@exhaustive
@pytest.mark.parametrize(("folder", "dtype"), [("tiny/llama", "q4"), ("mlx/qwen3_moe-4bit", "auto")])
def test_a_shard_stays_within_its_budget_and_gives_it_back(folder, dtype):
    model, before = describe(REFERENCE / folder, dtype), bytes_held()
    spec, reports = ShardSpec(model, 0, 4), []
    with Pipeline(model, engine="tinygrad", on_progress=reports.append) as pipeline:
        ragged_steps(pipeline)
        assert spec.kv_bytes < bytes_held() - before <= spec.memory_bytes
    assert bytes_held() <= before
    # Norms, routers and smaller groups weigh more in a tiny model, but floats would take 3.5 times the budget.
    assert max(report.total for report in reports if report.phase == "loading") < 1.3 * spec.weight_bytes


@pytest.mark.parametrize(("raised", "reported"), [(InterruptedError, InterruptedError), (MemoryError, ModelError)])
def test_a_load_that_is_given_up_leaves_nothing(raised, reported):
    def give_up(progress):
        if progress.phase == "compiling" and progress.done == 2:
            raise raised

    model, before = describe(TINY, "f32"), bytes_held()
    with pytest.raises(reported) as kept:
        load(model, engine="tinygrad", on_progress=give_up)
    assert bytes_held() <= before, kept


@exhaustive
def test_any_thread_may_compile():
    """Each odd size of cache needs kernels of its own."""

    def logits(kv_tokens):
        with Pipeline(describe(TINY, "f32", kv_tokens=kv_tokens), engine="tinygrad") as pipeline:
            return pipeline.step({0: [1, 2]})

    here = logits(320)
    with ThreadPoolExecutor(1) as other_thread:
        np.testing.assert_array_equal(other_thread.submit(logits, 352).result(), here)
    assert (cache_folder() / "tinygrad" / "kernels.db").exists()


@exhaustive
def test_a_context_of_less_than_a_page():
    model, tokens = describe(TINY, "f32", context=8), some_tokens(8)
    with Pipeline(model, engine="tinygrad") as own, Pipeline(model) as other:
        np.testing.assert_allclose(own.feed(0, tokens, 7), other.feed(0, tokens), atol=0.02)
