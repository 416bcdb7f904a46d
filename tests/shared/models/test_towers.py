"""Vision towers as their configs describe them, and what is refused."""

import json

import msgspec
import pytest

from shardctl import ModelError
from shardctl.shared.models.vision import read_tower
from shardctl.shared.models.vision.tower import Tower
from tests.models import REFERENCE
from tests.pictures import PICTURE_CHECKPOINTS

# The sizes of Qwen3.5-27B's tower are the defaults, apart from its output.
QWEN = {"model_type": "qwen3_5", "text_config": {"hidden_size": 5120}, "vision_config": {"out_hidden_size": 5120}}
SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "patch_size": 14}


def tiny(name, vision=None, **changes):
    config = json.loads((REFERENCE / "pictures" / name / "config.json").read_text()) | changes
    return config | {"vision_config": config["vision_config"] | (vision or {})}


def test_the_weights_are_as_many_as_transformers_has():
    assert read_tower(QWEN).weight_bytes == 4 * 460_730_096


@pytest.mark.parametrize(
    ("config", "side", "rows", "multiply_adds"),
    [
        (tiny("gemma3", SO400M | {"image_size": 448}, mm_tokens_per_image=64), 448, 64, 18_704_498_688),
        (tiny("idefics3", SO400M | {"image_size": 384}, scale_factor=3), 384, 81, 12_870_897_408),
    ],
)
def test_the_cost_of_a_tile_is_what_torch_counts(config, side, rows, multiply_adds):
    tower = read_tower(config | {"vision_config": config["vision_config"] | {"num_hidden_layers": 1}})
    assert tower.rows(side, side) == tower.max_rows == rows
    assert tower.multiply_adds(side, side) == multiply_adds


@pytest.mark.parametrize(
    ("processor", "rows"),
    [
        (None, 2048),
        ({"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}, 2048),
        ({"size": {"longest_edge": 1_003_520}}, 980),
        ({"size": {"longest_edge": 16_777_216}, "max_pixels": 102_400}, 100),
    ],
)
def test_qwen_takes_the_lower_of_two_limits_on_rows(processor, rows):
    assert read_tower(QWEN | {"image_processor": processor}).max_rows == rows


def test_each_channel_is_normalised_as_the_processor_says():
    processor = {"image_mean": [0.5, 0.25, 0], "image_std": [0.5, 0.5, 2], "rescale_factor": 0.5}
    tower = read_tower(QWEN | {"image_processor": processor})
    assert (tower.pixel_scale, tower.pixel_offset) == ((1, 1, 0.25), (-1, -0.5, 0))


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_a_tower_is_small_hashable_data(name):
    tower = read_tower(tiny(name))
    packed = msgspec.msgpack.encode(tower)
    assert len(packed) < 400
    assert {tower} == {msgspec.msgpack.decode(packed, type=Tower)}
    assert tower.is_bidirectional == (name in ("gemma3", "gemma4_bidirectional"))


@pytest.mark.parametrize(("stored", "held"), [("F32", "f32"), ("BF16", "bf16"), ("F16", "f16"), ("Q8_0", "f16")])
def test_matrices_are_held_as_they_are_stored_or_as_float16(stored, held):
    types = {"visual.blocks.0.mlp.linear_fc1.weight": stored, "visual.blocks.0.mlp.linear_fc1.bias": "F32"}
    assert read_tower(QWEN, types).dtype == held


def test_a_model_without_a_tower_or_its_tensors_has_none():
    assert read_tower(QWEN | {"vision_config": None}) is None
    assert read_tower(QWEN, {"model.norm.weight": "BF16"}) is None


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "qwen3_vl", "vision_config": {"deepstack_visual_indexes": [5]}}, "deepstack_visual_indexes"),
        (tiny("qwen3_5", {"deepstack_visual_indexes": [1]}), "deepstack_visual_indexes"),
        (tiny("qwen3_5", {"out_hidden_size": 32}), "out_hidden_size"),
        (tiny("qwen3_5", {"num_position_embeddings": 35}), "num_position_embeddings"),
        (tiny("qwen3_5", {"num_heads": 5}), "5 heads"),
        (tiny("qwen3_5", {"num_heads": 16}), "multiple of 4"),
        (tiny("qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}), "rope_type"),
        (tiny("qwen3_5", image_processor={"image_std": [1, 1]}), "image_std"),
        (tiny("qwen3_5", image_processor={"image_std": 0}), "image_std"),
        (tiny("idefics3", {"hidden_act": "quick_gelu"}), "hidden_act"),
        (tiny("idefics3", {"num_channels": 1}), "num_channels"),
        (tiny("idefics3", {"patch_size": [4, 8]}), "patch_size"),
        (tiny("idefics3", {"num_hidden_layers": 0}), "num_hidden_layers"),
        (tiny("idefics3", scale_factor=3), "merged by 3"),
        (tiny("gemma3", {"model_type": "clip_vision_model"}), "clip_vision_model"),
        (tiny("gemma3", mm_tokens_per_image=37), "mm_tokens_per_image"),
        (tiny("gemma3", mm_tokens_per_image=0), "mm_tokens_per_image"),
        (tiny("gemma4", {"num_key_value_heads": 2}), "num_key_value_heads"),
        (tiny("gemma4", {"hidden_size": 72}), "hidden_size"),
        (tiny("gemma4", image_processor={"max_soft_tokens": 0}), "max_soft_tokens"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, cause):
    with pytest.raises(ModelError, match=cause):
        read_tower(config)
