"""Which models can be trained, and which activations are kept."""

import pytest

from shardctl import InvalidRequestError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec, check_trainable, kept_layers, training_bytes
from tests.models import CHECKPOINTS, REFERENCE, SMOL, TINY_DECODER_EMBEDDER, TINY_EMBEDDER, describe

OBSTACLES = {
    "deepseek_v3": "experts blocks and latent attention blocks",
    "gemma4_experts": "experts beside mlp blocks",
    "glm4_moe": "experts blocks",
    "glm4_moe_lite": "experts blocks and latent attention blocks",
    "gpt_oss": "attention sinks and experts blocks",
    "mixtral": "experts blocks",
    "qwen3_5_moe_text": "experts blocks and gated attention and gated delta blocks",
    "qwen3_5_text": "gated attention and gated delta blocks",
    "qwen3_moe": "experts blocks",
}


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_a_family_has_reference_gradients_or_is_refused_by_name(family):
    model = describe(REFERENCE / "tiny" / family, "f32")
    if (REFERENCE / "gradients" / f"{family}.npz").exists():
        check_trainable(model)
    else:
        with pytest.raises(InvalidRequestError, match=f"model has {OBSTACLES[family]}, which"):
            check_trainable(model)


@pytest.mark.parametrize("folder", [TINY_EMBEDDER, TINY_DECODER_EMBEDDER])
def test_an_embedder_is_refused(folder):
    with pytest.raises(InvalidRequestError, match="pooling"):
        check_trainable(describe(folder, "f32", context=64))


def test_long_micro_batches_keep_fewer_layers():
    spec = ShardSpec(describe(SMOL, "bf16"), 0, 16)
    short, long = (TrainingSpec(16, 16, tokens) for tokens in (512, 2048))
    assert kept_layers(spec, short) == range(16)
    assert kept_layers(spec, long) == range(12, 16)
    assert training_bytes(spec, long, 3) < 2 * training_bytes(spec, short, 3)
