"""The text model inside a checkpoint that also has a vision tower, an audio tower and a draft head."""

import json
import shutil

import numpy as np
import pytest

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights, tensors_of
from tests.checkpoints import read_tensors, write_tensors
from tests.models import REFERENCE, describe

# In another type than the text model's, so that they would change its dtype if they were counted.
OTHERS = dict.fromkeys(
    [
        "model.visual.blocks.0.attn.qkv.weight",
        "model.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight",
        "model.embed_vision.embedding_projection.weight",
        "model.audio_tower.layers.0.self_attn.q_proj.linear.weight",
        "mtp.fc.weight",
        "mtp.layers.0.self_attn.q_proj.weight",
        "model.language_model.layers.99.eh_proj.weight",
    ],
    ("F32", [256, 256], bytes(4 * 256 * 256)),
)


def as_published(original, folder, model_type):
    shutil.copytree(original, folder)
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in read_tensors(folder).items()}
    write_tensors(folder, tensors | OTHERS, files=2)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": model_type, "tie_word_embeddings": text.pop("tie_word_embeddings")}
    towers = {"vision_config": {"hidden_size": 256}, "audio_config": None}
    (folder / "config.json").write_text(json.dumps(outer | towers | {"text_config": text}))
    return folder


def read(model):
    """The names of the tensors that are fetched, and the values of all weights."""
    checkpoint = Checkpoint(model.source, lambda _: None)
    groups = shard_weights(ShardSpec(model, 0, model.architecture.layer_count), checkpoint)
    checkpoint.fetch(tensors_of(groups))
    values = [weight.floats(0, weight.rows).ravel() for group in groups.values() for weight in group.values()]
    return tensors_of(groups), np.concatenate(values)


@pytest.mark.parametrize(
    ("checkpoint", "model_type"),
    [
        ("qwen3_5_text", "qwen3_5"),
        ("qwen3_5_moe_text", "qwen3_5_moe"),
        ("gemma4_text", "gemma4"),
        ("gemma4_experts", "gemma4"),
    ],
)
def test_it_is_the_text_model_and_nothing_else_is_fetched_or_counted(tmp_path, checkpoint, model_type):
    original = REFERENCE / "tiny" / checkpoint
    text, multimodal = describe(original, "auto"), describe(as_published(original, tmp_path / "m", model_type), "auto")
    assert multimodal.architecture == text.architecture
    assert (multimodal.dtype, multimodal.weight_bytes) == (text.dtype, text.weight_bytes)
    (fetched, values), (expected_fetched, expected_values) = read(multimodal), read(text)
    assert fetched == expected_fetched
    np.testing.assert_array_equal(values, expected_values)
