"""What MLX makes of the blocks of ggml's types, against what the `gguf` package does."""

import gguf
import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.mlx import SUPPORT
from shardctl.worker.engines.mlx.ggml_forms import AFFINE_BITS, GROUP, to_affine, to_mxfp4
from tests.exhaustive import matrix
from tests.ggml import dequantised, random_blocks
from tests.gguf_files import write_gguf
from tests.models import describe
from tests.worker.engines.pipeline import Pipeline, some_tokens

mx = pytest.importorskip("mlx.core", exc_type=ImportError)


def errors_in_steps(name):
    """Of each weight, in units of its group's scale."""
    blocks = random_blocks(name, 3, 512)
    words, scales, biases = to_affine(PackedGgml(name), blocks)
    values = mx.dequantize(*map(mx.array, (words, scales, biases)), group_size=GROUP, bits=AFFINE_BITS[name])
    errors = np.abs(np.array(values) - dequantised(name, blocks)).reshape(3, -1, GROUP)
    return errors / np.maximum(np.abs(scales), 1e-4)[..., None]


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q8_0"])
def test_an_affine_type_keeps_its_values(name):
    assert errors_in_steps(name).max() < 1e-3


@pytest.mark.parametrize("name", ["IQ4_NL", "IQ4_XS"])
def test_uneven_values_move_to_the_nearest_even_step(name):
    assert errors_in_steps(name).max() == pytest.approx(0.5, abs=1e-3)


def test_one_half_of_each_group_of_q6_k_keeps_its_values():
    halves = errors_in_steps("Q6_K").reshape(3, -1, 2, 16)
    assert halves.max(axis=-1).min(axis=-1).max() < 1e-3
    assert halves.max() <= 1  # the lowest level, with its sign turned, is one step too high
    assert np.mean(halves > 0.501) < 0.01


def test_mxfp4_keeps_its_values():
    blocks = random_blocks("MXFP4", 3, 96)
    values = mx.dequantize(*map(mx.array, to_mxfp4(PackedGgml("MXFP4"), blocks)), mode="mxfp4", dtype=mx.float32)
    np.testing.assert_array_equal(np.array(values), dequantised("MXFP4", blocks))


def mixed_type(tensor):
    """Types differ within the stack of queries, keys and values, and within those of gates and ups. Q5_1 is widened."""
    types = {"attn_v": "Q8_0", "attn_k": "Q5_0", "ffn_up": "Q5_0", "ffn_gate": "MXFP4", "attn_output": "Q5_1"}
    return gguf.GGMLQuantizationType[next((name for part, name in types.items() if part in tensor), "Q4_0")]


@matrix("family", ["gpt_oss", "gemma4_text", "gemma4_experts", "qwen3_5_moe_text", "deepseek_v3"])
def test_a_file_of_many_types_is_held_as_the_broker_counts_it(family, tmp_path, active_bytes, monkeypatch):
    def logits(dtype):
        model = describe(file, dtype)
        counted = ShardSpec(model, 0, model.architecture.layer_count, encoding_sizes=SUPPORT.encoding_sizes)
        before = active_bytes()
        with Pipeline(model, engine="mlx") as pipeline:
            assert active_bytes() - before == pytest.approx(counted.weight_bytes, rel=0.01)
            return pipeline.feed(0, some_tokens(33))

    file = write_gguf(tmp_path / "model.gguf", family, quantisation=mixed_type)
    decoded = logits("f32")
    assert np.median(np.abs(logits("auto") - decoded)) < 0.02
