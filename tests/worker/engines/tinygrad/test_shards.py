"""What the contract suite cannot see: memory, threads, compilation, and the cutting of steps and weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import gguf
import numpy as np
import pytest

from shardctl import ModelError
from shardctl.shared.models.blocks import Experts, GatedDelta, LatentAttention, Mlp
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.paths import cache_folder
from shardctl.shared.protocol.steps import Span
from shardctl.worker.weights.converted import ConvertedWeights
from tests.checkpoints import with_random_layers
from tests.exhaustive import exhaustive, matrix
from tests.gguf_files import write_gguf
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens


def bytes_held():
    """By tinygrad, for use or for reuse."""
    from tinygrad import Device, GlobalCounters

    spare = sum(size * len(buffers) for (size, _), buffers in Device.default.allocator.cache.items())
    return GlobalCounters.mem_used_per_device[Device.DEFAULT] + spare


def ragged_steps(pipeline):
    """Batches end in mid-span, tiles in mid-air, lone tokens stand between chunks, and a used slot is taken anew."""
    pipeline.prefill(0, some_tokens(150))
    pipeline.prefill(2, some_tokens(45, 3))
    pipeline.each("snapshot", 2, 45)
    logits = [pipeline.step({1: some_tokens(70, 1), 0: [5], 2: some_tokens(97, 2)}, range(60, 81))]
    pipeline.each("fork", 3, 2, 45)
    pipeline.each("free", 1)
    logits.append(pipeline.step({4: [7, 8], 0: [1], 3: [2], 2: [3]}))
    pipeline.each("truncate", 2, 45)
    pipeline.each("drop_snapshot", 2, 45)
    return np.concatenate([*logits, pipeline.step({3: [4]}), pipeline.step({2: [6, 7], 4: [9]})])


def assert_agrees_with_cpu(model, reference=None, device=None):
    with Pipeline(model, engine="tinygrad", device=device) as own, Pipeline(reference or model) as other:
        np.testing.assert_allclose(ragged_steps(own), ragged_steps(other), atol=0.02)


@exhaustive
@pytest.mark.parametrize("device", ["CPU", "CUDA"], indirect=True)
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_moe_text", "gpt_oss", "deepseek_v3"])
def test_ragged_steps_agree_with_the_cpu_engine(family, device):
    assert_agrees_with_cpu(describe(REFERENCE / "tiny" / family, "f32"), device=device)


@exhaustive
def test_sizes_that_are_no_power_of_two(tmp_path):
    """In one layer with the gated delta rule, and one with latent attention and experts."""
    delta = GatedDelta(key_heads=3, value_heads=6, key_dim=48, value_dim=16, conv_size=3, tiled_heads=True)
    rope = Rope(1e4, interleaved=True)
    latent = LatentAttention(heads=3, latent_dim=48, nope_dim=20, rope_dim=6, value_dim=80, rope=rope, scale=0.2)
    experts = Experts(9, active=3, width=96, scoring="sigmoid", choice_bias=True, groups=3, active_groups=2)
    for family, layer in ("qwen3_5_text", Layer(delta, Mlp(96))), ("deepseek_v3", Layer(latent, experts)):
        assert_agrees_with_cpu(with_random_layers(tmp_path / family, family, [layer]))


@exhaustive
def test_each_tensor_of_a_stack_stays_in_its_own_type(tmp_path):
    types = {"attn_v": "Q5_0", "ffn_up_exps": "MXFP4"}
    file = write_gguf(
        tmp_path / "model.gguf",
        "qwen3_moe",
        quantisation=lambda name: gguf.GGMLQuantizationType[types.get(name.split(".")[-2], "Q8_0")],
    )
    packed, reports = describe(file, "auto"), []
    assert_agrees_with_cpu(packed, reference=describe(file, "f32"))
    load(packed, engine="tinygrad", on_progress=reports.append).close()
    loaded_bytes = max(report.total for report in reports if report.phase == "loading")
    assert loaded_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)


@exhaustive
def test_weights_in_pieces_change_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.formats._WEIGHTS_AT_ONCE", 1500)
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.weights._WORDS_AT_ONCE", 1500)
    assert_agrees_with_cpu(describe(shutil.copytree(TINY, tmp_path / "unconverted"), "f32"))


def test_weights_are_converted_once_and_again_if_damaged(monkeypatch, tmp_path):
    from shardctl.worker.engines.tinygrad import formats

    model = describe(shutil.copytree(TINY, tmp_path / "unconverted"), "q4")
    quantise = Mock(wraps=formats.quantise)
    monkeypatch.setattr(formats, "quantise", quantise)

    def logits_and_conversions():
        quantise.reset_mock()
        with Pipeline(model, engine="tinygrad") as pipeline:
            return pipeline.step({0: [1, 2]}).tolist(), quantise.call_count

    logits, conversions = logits_and_conversions()
    assert conversions > 7
    assert logits_and_conversions() == (logits, 0)
    file = ConvertedWeights(model.source, "tinygrad-q4", formats.FORMAT_VERSION).folder / "layer-1.bin"
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert logits_and_conversions() == (logits, 7)


@matrix("family", ["llama", "qwen3_5_text"])
def test_what_lies_in_unused_cache_does_no_harm(family):
    model, tokens = describe(REFERENCE / "tiny" / family, "f32"), some_tokens(5)
    with Pipeline(model, (2,), engine="tinygrad") as pipeline:
        clean = pipeline.feed(0, tokens)
        pipeline.shards[1].forward([Span(1, 0, 32)], np.full((32, 64), np.nan, np.float32), [])
        pipeline.shards[1].free(1)
        np.testing.assert_array_equal(pipeline.feed(2, tokens), clean)


def test_no_step_compiles_anything(monkeypatch):
    with Pipeline(describe(TINY, "f32"), engine="tinygrad") as pipeline:
        monkeypatch.setattr("shardctl.worker.engines.tinygrad.language.launch.compile_trace", None)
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


@exhaustive
@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
def test_a_gpu_of_another_maker(device, card, monkeypatch):
    """It has groups of threads, but none of NVIDIA's instructions."""
    from shardctl.worker.engines.tinygrad.language import device_features

    other = "CUDA:7"
    monkeypatch.setattr(device_features, "CUDARenderer", type(None))
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.step_program._SMALL_BATCHES", (1,))  # fewer to compile
    assert not device_features.features_of(other).has_intrinsics

    def logits(**options):
        with Pipeline(describe(REFERENCE / "tiny/qwen3_moe", "f16"), **options) as pipeline:
            steps = [{0: some_tokens(35)}, {0: [1]}, {0: [2], 1: [3, 4]}]
            return np.concatenate([pipeline.step(tokens) for tokens in steps])

    np.testing.assert_allclose(logits(engine="tinygrad", device=other), logits(), atol=0.02)
