"""Every family gives the same answers from llama.cpp's GGUF files as from the checkpoints that they were made of."""

import gguf
import numpy as np
import pytest

from tests.engines import need
from tests.exhaustive import matrix, quick_among
from tests.gguf_files import DELEGATED, RECORDS, tensors_of, write_gguf, write_twin
from tests.models import CHECKPOINTS, DELEGATED_FAMILIES, REFERENCE, TOLERANCE, allowed_cuts, describe, tiny_case
from tests.worker.engines.pipeline import Pipeline, follow, log_softmax, some_tokens

# Sums in another order, which the KV cache's float16 magnifies.
SAME = 0.02
KEEP_ALL_SETTINGS = ["llama", "qwen3_5_moe_text", "gemma4_text", "glm4_moe"]


def logprobs(path, engine="cpu", dtype="f32"):
    model = describe(path, dtype)
    with Pipeline(model, allowed_cuts(model)[:1], engine=engine) as pipeline:
        return np.array([log_softmax(row) for row in pipeline.feed(0, some_tokens(48))])


def difference(file, twin, engine="cpu"):
    return np.abs(logprobs(file, engine) - logprobs(twin, engine)).max()


def test_every_tiny_checkpoint_has_been_through_the_converter():
    assert set(CHECKPOINTS) <= set(RECORDS)
    # The converter takes InternLM3 for a Llama, and does not know the other two.
    assert set(DELEGATED_FAMILIES) - set(DELEGATED) == {"internlm3", "helium", "mimo"}


@pytest.mark.parametrize("name", [name for name in RECORDS if name not in DELEGATED])
@pytest.mark.parametrize("engine", quick_among(["cpu", "mlx"], ["cpu"]), indirect=True)
def test_the_same_answers_as_from_safetensors(engine, name, tmp_path):
    """tinygrad compiles each model anew, so it reads only the split sets below."""
    twin = write_twin(tmp_path / "twin", name)
    assert difference(write_gguf(tmp_path / "model.gguf", name), twin, engine) < SAME


@matrix("name", DELEGATED, quick=["gemma"])
def test_the_families_that_only_mlx_runs(name, tmp_path):
    twin = write_twin(tmp_path / "twin", name)
    assert difference(write_gguf(tmp_path / "model.gguf", name), twin, need("mlx")) < SAME


@matrix("name", KEEP_ALL_SETTINGS, quick=["qwen3_5_moe_text"])
def test_a_split_set_gives_what_transformers_does(engine, name, tmp_path):
    write_gguf(tmp_path / "model.gguf", name, split_max_tensors=20, small_first_shard=True)
    model = describe(max(tmp_path.iterdir()), "auto")
    with Pipeline(model, allowed_cuts(model), engine=engine) as pipeline:
        assert np.max(follow(pipeline, tiny_case(name))) < TOLERANCE


def test_latent_attention_in_the_older_layout(engine, tmp_path):
    tensors = {}
    for layer in range(4):
        keys, values = (tensors_of("deepseek_v3")[f"blk.{layer}.attn_{part}_b.weight"] for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 32)
        tensors |= dict.fromkeys(f"blk.{layer}.attn_{part}_b.weight" for part in "kv")
    sizes = {"key_length": 48, "value_length": 16, "head_count_kv": 4, "key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    file = write_gguf(tmp_path / "model.gguf", "deepseek_v3", metadata, tensors)
    assert difference(file, write_twin(tmp_path / "twin", "deepseek_v3"), engine) < SAME


def test_a_stated_scale_and_pattern_of_windows_count(tmp_path):
    stated = {"gemma3.attention.scale": 1 / 16, "gemma3.attention.sliding_window_pattern": 2}
    file = write_gguf(tmp_path / "model.gguf", "gemma3_text", stated)
    assert difference(file, REFERENCE / "tiny" / "gemma3_text") < SAME


@matrix("name", ["qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"], quick=["qwen3_5_text"])
def test_quantised_files_are_the_same_model_roughly(engine, name, tmp_path):
    rounded = write_gguf(tmp_path / "q8.gguf", name, quantisation=gguf.GGMLQuantizationType.Q8_0)
    exact = logprobs(write_gguf(tmp_path / "f32.gguf", name), engine)
    assert 0 < np.median(np.abs(logprobs(rounded, engine, "auto") - exact)) < 0.1
