"""An adapter gives PEFT's logits over every format of weights, with the same bits however the work is divided."""

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.cpu.adapter import LowRankPanels
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.lora import low_rank_weights
from tests.adapters import PROMPT, adapter_tensors, peft_logits, with_adapter, write_adapter
from tests.exhaustive import matrix
from tests.gguf_files import write_gguf, write_twin
from tests.models import CHECKPOINTS, REFERENCE, TINY, allowed_cuts, describe
from tests.worker.engines.pipeline import Pipeline, some_tokens

# The KV cache is float16, and PEFT's is float32.
CLOSE = 0.02


def adapted(tmp_path, name, dtype="f32", base=None):
    return with_adapter(describe(base or REFERENCE / "tiny" / name, dtype), write_adapter(tmp_path / "adapter", name))


def last_logits(model, **options):
    with Pipeline(model, allowed_cuts(model)[:1], **options) as pipeline:
        return pipeline.feed(0, PROMPT.tolist())[-1]


@matrix("name", CHECKPOINTS, quick=["llama", "phi3", "deepseek_v3", "qwen3_5_moe_text", "gemma4_text"])
def test_each_family_gives_the_logits_of_peft(name, tmp_path):
    assert_allclose(last_logits(adapted(tmp_path, name)), peft_logits(name), atol=CLOSE)


@matrix("name", ["gemma3", "gemma4", "idefics3", "qwen3_5"], quick=["idefics3"])
def test_the_language_model_of_a_multimodal_checkpoint(name, tmp_path):
    model = adapted(tmp_path, f"pictures/{name}", base=REFERENCE / "pictures" / name)
    assert_allclose(last_logits(model), peft_logits(f"pictures/{name}"), atol=CLOSE)


@matrix("name", ["llama", "phi3", "qwen3_5_moe_text", "glm4_moe_lite", "gemma4_experts"])
def test_two_ranks(name, tmp_path):
    assert_allclose(last_logits(adapted(tmp_path, name), ranks=2), peft_logits(name), atol=CLOSE)


@matrix("name", CHECKPOINTS, quick=["llama", "qwen3_5_text"])
def test_a_gguf_file_takes_the_same_adapter(name, tmp_path):
    file = adapted(tmp_path, name, base=write_gguf(tmp_path / "model.gguf", name))
    twin = adapted(tmp_path, name, base=write_twin(tmp_path / "twin", name))
    assert_allclose(last_logits(file), last_logits(twin), atol=CLOSE)


@matrix("name", ["llama", "deepseek_v3", "qwen3_5_moe_text", "gemma4_text"], quick=["llama"])
@pytest.mark.parametrize("dtype", ["bf16", "q8"])
def test_other_formats_are_near_peft_and_the_base_is_not(name, dtype, tmp_path):
    model = adapted(tmp_path, name, dtype)
    error, without = (np.abs(last_logits(m) - peft_logits(name)).mean() for m in (model, replace(model, adapter=None)))
    assert error < without / 5


@matrix("case", [("llama", "q4"), ("deepseek_v3", "f32"), ("qwen3_5_moe_text", "q8")], quick=[("llama", "q4")], ids=str)
def test_chunks_threads_splits_and_batches_change_no_bit(case, tmp_path):
    model, tokens = adapted(tmp_path, *case), some_tokens(45)
    with Pipeline(model) as one, Pipeline(model, (1, 3), threads=3) as other:
        expected = one.feed(0, tokens, chunk=1)
        assert_array_equal(other.feed(0, tokens, chunk=17), expected)
        assert_array_equal(other.step({1: some_tokens(3, seed=1), 2: tokens})[3:], expected)


def test_some_modules_of_some_layers_equal_all_with_zeros_for_the_rest(tmp_path):
    tensors = adapter_tensors()
    some = {name: each for name, each in tensors.items() if ".2.self_attn.v_proj" in name or ".0.mlp.up" in name}
    padded = {name: some.get(name, np.zeros_like(each)) for name, each in tensors.items()}
    base = describe(TINY, "f32")
    sparse = last_logits(with_adapter(base, write_adapter(tmp_path / "some", tensors=some)))
    assert_array_equal(sparse, last_logits(with_adapter(base, write_adapter(tmp_path / "all", tensors=padded))))
    assert np.abs(sparse - last_logits(base)).max() > 0.1


def test_the_converted_weights_of_the_base_are_used_as_they_are(tmp_path):
    model = adapted(tmp_path, "llama", "q8", base=write_twin(tmp_path / "twin", "llama"))

    def files():
        return {file: file.stat().st_mtime_ns for file in TensorCache(model.source).folder.rglob("*.bin")}

    last_logits(replace(model, adapter=None))
    before = files()
    last_logits(model)
    assert before and files() == before


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_5_text"])
def test_the_plan_counts_what_is_held(name, tmp_path):
    model = adapted(tmp_path, name)
    spec = ShardSpec(model, 1, 3)
    layers = low_rank_weights(spec, Checkpoint(model.source, lambda _: None), lambda _: None)
    weights = [each for layer in layers.values() for each in layer.values()]
    held = sum(factor.data.array.nbytes for each in weights for factor in LowRankPanels.of(each))
    planned = spec.memory_bytes - ShardSpec(replace(model, adapter=None), 1, 3).memory_bytes
    assert layers.keys() == {1, 2}
    assert held <= planned < 3 * held
