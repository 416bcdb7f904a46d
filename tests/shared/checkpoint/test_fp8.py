"""FP8 checkpoints: the values against torch's, and whole models against their weights in float32."""

import json
import shutil

import numpy as np
import pytest

from shardctl.broker.core.planning import notes
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights, tensors_of
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.models import REFERENCE, TOLERANCE, describe
from tests.worker.engines.pipeline import Pipeline, log_softmax, some_tokens

TORCH = {
    name: np.float32(np.array(row, float)) for name, row in json.loads((REFERENCE / "fp8.json").read_text()).items()
}
NUMBERS = np.flatnonzero(~np.isnan(TORCH["F8_E4M3"])).astype(np.uint8)
UNCONVERTED = "model.layers.1.self_attn.o_proj"
QUERY = "model.layers.0.self_attn.q_proj.weight"


def quantised(folder, family, block, scale_type="F32", suffix="_scale_inv", **settings):
    """Two checkpoints with the same random projections: in FP8, and in float32. A size of 0 in `block` is all."""
    original = REFERENCE / "tiny" / family
    random, encoded, decoded = np.random.default_rng(0), read_tensors(original), read_tensors(original)
    for name, (_, shape, _) in read_tensors(original).items():
        if "_proj" not in name or len(shape) < 2 or name.endswith("bias") or name.startswith(UNCONVERTED):
            continue
        rows, columns = (np.arange(size) // (edge or size) for size, edge in zip(shape[-2:], block, strict=True))
        grid = (*shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1)
        levels = random.choice(NUMBERS, shape)
        exponents = random.integers(116, 118, grid, np.uint8)
        scales = TORCH["F8_E8M0"][exponents]
        if scale_type == "F32":
            scales = scales * random.uniform(0.5, 1, grid).astype(np.float32)
        stored = scales if scale_type == "F32" else exponents
        encoded[name] = "F8_E4M3", shape, levels.tobytes()
        encoded[name + suffix] = scale_type, grid if any(block) else grid[:-2], stored.tobytes()
        decoded[name] = "F32", shape, (TORCH["F8_E4M3"][levels] * scales[..., rows[:, None], columns]).tobytes()
    folders = [shutil.copytree(original, folder / name) for name in ("encoded", "decoded")]
    write_tensors(folders[0], encoded)
    write_tensors(folders[1], decoded)
    settings = {"quant_method": "fp8", "weight_block_size": block if all(block) else None} | settings
    edit_json(folders[0] / "config.json", quantization_config=settings)
    return folders


def weights_of(folder, rank=0, ranks=1):
    model = describe(folder, "f32")
    checkpoint = Checkpoint(model.source, lambda _: None)
    groups = shard_weights(ShardSpec(model, 0, model.architecture.layer_count, rank, ranks), checkpoint)
    checkpoint.fetch(tensors_of(groups))
    # In two reads, of which the second begins inside a block.
    return [
        weight.floats(start, end)
        for group in groups.values()
        for weight in group.values()
        for start, end in ((0, 1), (1, max(weight.rows, 1)))
        if start < end
    ]


@pytest.mark.parametrize(
    ("family", "block", "others"),
    [
        pytest.param("deepseek_v3", (128, 128), {}, id="as published"),
        pytest.param("deepseek_v3", (24, 40), {"scale_type": "F8_E8M0", "scale_fmt": "ue8m0"}, id="ragged, ue8m0"),
        pytest.param("gpt_oss", (24, 40), {}, id="experts in one tensor"),
        pytest.param("qwen3", (0, 0), {"activation_scheme": "static"}, id="a scale for each tensor"),
        pytest.param("qwen3", (1, 0), {"suffix": "_scale"}, id="a scale for each row"),
    ],
)
def test_a_rank_reads_the_values_that_torch_does(tmp_path, family, block, others):
    encoded, decoded = quantised(tmp_path, family, block, **others)
    for own, expected in zip(weights_of(encoded, 1, 2), weights_of(decoded, 1, 2), strict=True):
        np.testing.assert_array_equal(own, expected)


def test_a_model_is_widened_which_is_counted_and_told(tmp_path):
    encoded, decoded = quantised(tmp_path, "qwen3", (48, 48), modules_to_not_convert=[UNCONVERTED])
    model = describe(encoded, "auto")
    assert model.weight_bytes == describe(decoded, "bf16").weight_bytes
    in_fp8 = sum(len(content) for dtype, _, content in read_tensors(encoded).values() if dtype == "F8_E4M3")
    assert [(each.stored_bytes, each.held_bytes) for each in model.widened] == [(in_fp8, 2 * in_fp8)]
    assert "F8_E4M3" in notes.about(model) and "widened to bf16" in notes.about(model)
    assert notes.about(describe(encoded, "q8")) is None
    with Pipeline(model, (2,)) as own, Pipeline(describe(decoded, "f32")) as exact:
        logprobs = [[log_softmax(row) for row in pipeline.feed(0, some_tokens(16))] for pipeline in (own, exact)]
    np.testing.assert_allclose(*logprobs, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt to 'e5m2'"),
        ({"quant_method": "fp8", "scale_fmt": "e4m3"}, "scale_fmt"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "but blocks of 16 by 16 call for"),
        ({"quant_method": "fbgemm_fp8"}, "quantised with fbgemm_fp8"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, r"compressed-tensors \(float-quantized"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, settings, cause):
    encoded, _ = quantised(tmp_path, "qwen3", (48, 48), **settings)
    with pytest.raises(ModelError, match=cause):
        weights_of(encoded)


@pytest.mark.parametrize("fault", ["no scales", "not a number"])
def test_a_damaged_tensor_is_named(tmp_path, fault):
    encoded, _ = quantised(tmp_path, "qwen3", (48, 48))
    tensors = read_tensors(encoded)
    dtype, shape, content = tensors[QUERY]
    if fault == "no scales":
        del tensors[f"{QUERY}_scale_inv"]
    else:
        tensors[QUERY] = dtype, shape, b"\xff" + content[1:]
    write_tensors(encoded, tensors)
    with pytest.raises(ModelError, match=QUERY):
        weights_of(encoded)
